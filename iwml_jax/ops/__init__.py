"""Array primitives, with one implementation for each back end."""
