"""The weights that have a row for each token: the input embeddings and the output head."""

from typing import Any

import torch
from torch import Tensor


def embedding_names(model: Any) -> tuple[str, str]:
    """The input embeddings' module and the output head's."""
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()], names[model.get_output_embeddings()]


def vocabulary_size(model: Any) -> int:
    """Its embeddings' rows, which may be padded beyond the tokenizer's tokens."""
    return int(model.get_input_embeddings().weight.shape[0])


def has_tied_head(model: Any) -> bool:
    return getattr(model.get_output_embeddings(), "weight", None) is model.get_input_embeddings().weight


def untie_head(model: Any) -> None:
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.detach().clone())
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False


def with_rows(weight: Tensor, rows: int) -> Tensor:
    """New tokens start as the mean of the old, which leaves the predictions nearly as they were. A bias starts at 0."""
    if rows <= len(weight):
        return weight[:rows]
    start = weight.mean(dim=0, dtype=torch.float32).to(weight.dtype) if weight.ndim > 1 else weight.new_zeros(())
    return torch.cat([weight, start.expand(rows - len(weight), *weight.shape[1:])])


@torch.no_grad()
def resize_vocabulary(model: Any, rows: int) -> None:
    if (before := vocabulary_size(model)) != rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight[before:] = layer.weight[:before].mean(dim=0, dtype=torch.float32)
