"""Bytes in local files or in a Cloud Storage bucket."""
