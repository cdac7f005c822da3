"""The `iwml` command: parses flags, prints, and sets exit codes. It holds no run logic."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from iwml_jax.cli.flags import add_command_flags, create_command
from iwml_jax.cli.predict import EvaluateCommand, PredictCommand
from iwml_jax.cli.process import run_process
from iwml_jax.cli.reporting import ReportCommand
from iwml_jax.cli.setting_flags import add_setting_flags, create_config
from iwml_jax.cli.train import TrainCommand, WeightsCommand
from iwml_jax.runs.api import USER_DEFAULTS
from iwml_jax.runs.config import RunConfig

_COMMANDS: dict[str, Any] = {
    "train": TrainCommand,
    "predict": PredictCommand,
    "evaluate": EvaluateCommand,
    "weights": WeightsCommand,
    "report": ReportCommand,
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command that `arguments`, by default those of the process, name."""
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        prog="iwml", description="Few-shot classifiers for data unlike their training data."
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command_type in _COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command_type.__doc__.partition("\n")[0],
            description=command_type.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            usage="%(prog)s [flags]",
            allow_abbrev=False,
        )
        add_command_flags(subparser, command_type)
        if command_type.common_settings:
            defaults = RunConfig().with_defaults(**USER_DEFAULTS)
            add_setting_flags(subparser, defaults, arguments, command_type.common_settings)
    namespace = parser.parse_args(arguments)
    with run_process(subparsers.choices[namespace.command], namespace):
        command = create_command(_COMMANDS[namespace.command], namespace)
        command.run(create_config(namespace))
