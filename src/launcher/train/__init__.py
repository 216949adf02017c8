"""The worker: the loop, the strategies and checkpoints."""
