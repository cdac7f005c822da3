"""Feature extraction, prediction and metrics."""
