"""The records behind the documentation's tables, which `python -m results` regenerates."""
