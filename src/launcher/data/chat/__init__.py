"""From a dialogue to tokens and a loss mask, through the model's chat template."""
