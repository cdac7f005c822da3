"""Converts files and names to data sets and splits."""
