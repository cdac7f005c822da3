"""One optimisation stage: batches, the step, the loop and checkpoints."""
