"""What there is to run on: cards, host limits and the Slurm allocation."""
