"""The exception for errors that the user can correct."""


class UserError(ValueError):
    """Invalid data, settings or output directory.

    A message names a parameter in backticks, as in `test_tasks`. The commands print it without a
    traceback, and show each such parameter as its flag.
    """
