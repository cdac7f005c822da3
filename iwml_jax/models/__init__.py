"""Backbones, which map inputs to features, and the `Network` interface that learners use."""
