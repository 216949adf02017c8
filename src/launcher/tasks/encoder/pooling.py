"""sentence-transformers' Pooling and Dense modules, for batches that are padded on the right."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from launcher.errors import Refusal


def _pooled(mode: str, hidden: Tensor, mask: Tensor) -> Tensor:
    places = torch.arange(mask.shape[1], device=mask.device)
    if mode in ("cls", "lasttoken"):
        chosen = mask.long().argmax(dim=1) if mode == "cls" else (mask * places).argmax(dim=1)
        return torch.take_along_dim(hidden, chosen[:, None, None], dim=1)[:, 0]
    if mode == "max":
        return hidden.masked_fill(~mask[..., None], -torch.inf).amax(dim=1)
    weights = (mask * (places + 1) if mode == "weightedmean" else mask).float()[..., None]
    total = weights.sum(dim=1)
    return (hidden * weights).sum(dim=1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def pool(modes: Sequence[str], hidden: Tensor, mask: Tensor) -> Tensor:
    """From (texts, tokens, width) to (texts, width) for each mode, side by side. `mask` has the tokens that count."""
    return torch.cat([_pooled(mode, hidden.float(), mask) for mode in modes], dim=1)


class Dense(nn.Module):
    """Its weights have the names that they have in its folder."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        activation = settings.get("activation_function", "torch.nn.Tanh")
        reads = {settings.get(name) for name in ("module_input_name", "module_output_name")}
        is_plain = reads <= {None, "sentence_embedding"} and not settings.get("use_residual")
        if not (is_plain and activation.startswith("torch.nn.")):
            raise Refusal(
                "the model has a Dense module that is more than a linear layer with one of torch's activations."
            )
        self.linear = nn.Linear(settings["in_features"], settings["out_features"], settings.get("bias", True))
        self.activation = getattr(nn, activation.rpartition(".")[2])()

    def forward(self, pooled: Tensor) -> Tensor:
        output: Tensor = self.activation(self.linear(pooled))
        return output
