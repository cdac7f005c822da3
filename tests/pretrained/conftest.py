collect_ignore = ["create_references.py"]  # It imports torch, which the tests do not need.
