"""Composes stages into a run, and persists it."""
