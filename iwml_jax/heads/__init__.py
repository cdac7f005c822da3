"""Heads: convert support and query features to logits."""
