"""The model's own rotary function, compiled into one kernel for the queries and one for the keys."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from launcher.compat.torch import FakeTensor
from launcher.compat.transformers import with_global
from launcher.kernels.fused.base import TRIAL_TOKENS, Fusion, Trial, compiled, differentiated
from launcher.models.forward import is_wrapped, replace_forward
from launcher.models.towers import outside_towers
from launcher.models.work import stand_in

Rotate = Callable[..., tuple[Tensor, Tensor]]
_NAME = "apply_rotary_pos_emb"


def _forward(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, rotate: Rotate) -> tuple[Tensor, Tensor]:
    return rotate(query, key, cos, sin)


def _backward(grad_query: Tensor, grad_key: Tensor, cos: Tensor, sin: Tensor, rotate: Rotate) -> Any:
    # A rotation is linear, so its derivative is the same anywhere, and the queries and keys need not be kept.
    return torch.func.vjp(lambda query, key: rotate(query, key, cos, sin), grad_query, grad_key)[1](
        (grad_query, grad_key)
    )


class _Rotated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, rotate: Rotate) -> Any:
        ctx.save_for_backward(cos, sin)
        ctx.rotate = rotate
        if isinstance(query, FakeTensor):
            dtype = torch.promote_types(query.dtype, cos.dtype)
            return tuple(stand_in([each, cos, sin], each.shape, dtype) for each in (query, key))
        return compiled(_forward, query, key, cos, sin, rotate)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tables = ctx.saved_tensors
        if isinstance(grads[0], FakeTensor):
            return (*(stand_in([each, *tables], each.shape, each.dtype) for each in grads), None, None, None)
        return (*compiled(_backward, *grads, *tables, ctx.rotate), None, None, None)


def _rotation_in(module: Any) -> Rotate | None:
    """The function of queries, keys and two tables that this attention layer calls by name."""
    forward = inspect.unwrap(type(module).forward)
    if not isinstance(forward, FunctionType) or _NAME not in forward.__code__.co_names:
        return None
    rotate: Rotate | None = forward.__globals__.get(_NAME)
    size = getattr(module, "head_dim", None)
    return rotate if rotate and isinstance(size, int) and _table_width(rotate, size) else None


@cache
def _table_width(rotate: Rotate, size: int) -> int | None:
    """A column for each element of a head, or for each pair. None if it takes other arguments."""
    states = torch.ones(1, 3, 5, size)
    for width in (size, size // 2):
        with suppress(Exception):
            if [each.shape for each in rotate(states, states, *torch.ones(2, 1, 5, width))] == [states.shape] * 2:
                return width
    return None


class Rope(Fusion):
    """transformers has no hook for the rotation, so each attention layer gets its own copy of its forward method."""

    name = "RoPE"

    def attach(self, model: Any) -> bool:
        self.kinds: set[tuple[Rotate, int]] = set()
        for module in outside_towers(model):
            # The copy would take the place of a wrapper that is there already.
            rotate = None if is_wrapped(module) else _rotation_in(module)
            forward = rotate and with_global(type(module).forward, _NAME, partial(self._rotate, rotate))
            if rotate and forward:
                replace_forward(module, partial(forward, module))
                self.kinds.add((rotate, module.head_dim))
        return bool(self.kinds)

    def _rotate(self, rotate: Rotate, *args: Any, **kwargs: Any) -> Any:
        if not self.on or len(args) != 4 or kwargs or args[2].requires_grad:
            return rotate(*args, **kwargs)
        return _Rotated.apply(*args, rotate)

    def trials(self, device: torch.device, dtype: torch.dtype) -> Iterator[Trial]:
        tokens = TRIAL_TOKENS[device.type]
        for rotate, size in self.kinds:
            states = [
                torch.randn(1, tokens, heads, size, device=device, dtype=dtype).transpose(1, 2) for heads in (32, 8)
            ]
            leaves = [each.requires_grad_() for each in states]
            angles = torch.randn(1, tokens, _table_width(rotate, size) or 0, device=device, dtype=dtype)
            yield differentiated(partial(self._rotate, rotate, *leaves, angles.cos(), angles.sin()), leaves, dtype)
