"""What there is to run on: cards and host limits."""
