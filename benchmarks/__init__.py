"""Timings of iwml_jax against PyTorch and against itself. `make bench` runs them."""
