"""Learners, which define the loss and the prediction of one task."""
