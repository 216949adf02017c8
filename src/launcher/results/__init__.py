"""What a run hands over: an adapter or a whole model, its card, and the proof that it is what was trained."""
