"""The published configurations, one experiment a module."""
