"""Encoders, sequence-to-sequence models, and any model that is trained to embed.

They run as transformers' own classes, on padded batches. `stock.py` builds those, `model.py` gives objectives their
outputs, and `contrastive.py` has the steps of `objective=embed`. The result is always a whole model.
"""
