"""Images and audio: from what a row names, through the model's own processor, to a micro-batch's tensors."""
