"""Splitting one forward pass over ranks. `mesh.py` says which ranks, and `train/strategies/` shards the weights."""
