"""A checkpoint's trained weights, read whole into one process."""

from pathlib import Path

import torch
from torch import Tensor, nn

from launcher.errors import RunError
from launcher.train.checkpoint import reader, saved_shapes


def trained_weights(checkpoint: Path, prefix: str, dtype: torch.dtype) -> dict[str, Tensor]:
    weights = {
        key: torch.empty(shape, dtype=dtype)
        for key, (shape, _) in saved_shapes(checkpoint).items()
        if key.startswith(prefix)
    }
    reader(checkpoint)(weights)
    return {key.removeprefix(prefix): value for key, value in weights.items()}


def assign(model: nn.Module, weights: dict[str, Tensor]) -> None:
    for name, value in weights.items():
        model.get_parameter(name).data = value


def check_equal(folder: Path, found: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    for name, value in expected.items():
        if name not in found or not torch.equal(found[name].to(value.dtype), value):
            raise RunError(f"{name} did not read back from {folder} as it was trained.", "The checkpoint is unharmed.")
