"""The training loop, its tasks, losses, optimizers and checkpoints."""
