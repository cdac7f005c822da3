"""Weightings: convert a source and an unlabelled target to a weighted source."""
