"""Weights that have to be worked out from what a file holds, such as fused experts or dequantised matrices.

Each is made only when its block is placed, so that no rank holds more than about a block of them.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Deferred:
    """A weight whose shape is known, and whose values `make` works out when they are needed."""

    shape: torch.Size
    dtype: torch.dtype
    sources: list[Tensor]
    """The mapped tensors that it is made from."""
    make: Callable[[], Tensor]
    scales: "Deferred | None" = None
    """Where it is stored in FP8: what each of its codes is multiplied by."""


Stored = Tensor | Deferred


def value_of(stored: Stored) -> Tensor:
    return stored.make() if isinstance(stored, Deferred) else stored


def sources_of(stored: Stored) -> list[Tensor]:
    deferred = stored if isinstance(stored, Deferred) else _pending(stored)
    return deferred.sources if deferred else [value_of(stored)]


def as_parameter(stored: Stored, requires_grad: bool) -> nn.Parameter:
    if not isinstance(stored, Deferred):
        return nn.Parameter(stored, requires_grad)
    # It takes no memory, and is NaN so that any use of it would show.
    placeholder = nn.Parameter(torch.full((), torch.nan, dtype=stored.dtype).expand(stored.shape), requires_grad)
    vars(placeholder)["deferred"] = stored
    return placeholder


def _pending(parameter: Tensor) -> Deferred | None:
    """None too for a placeholder that has been given other values."""
    return None if any(parameter.stride()) else vars(parameter).get("deferred")


def stored_scales(parameter: Tensor) -> Tensor | None:
    """Until it is materialised."""
    deferred = _pending(parameter)
    return deferred.scales.make() if deferred and deferred.scales else None


def materialise(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        if deferred := _pending(parameter):
            parameter.data = deferred.make()
        vars(parameter).pop("deferred", None)
