"""A gated MLP's activation and product as one kernel each way. The activation's output is not kept."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.compat.torch import FakeTensor
from launcher.kernels.fused.base import TRIAL_TOKENS, Fusion, Trial, compiled, differentiated, twin_of
from launcher.models.forward import wrap_forward
from launcher.models.towers import outside_towers
from launcher.models.work import stand_in

Activation = Callable[[Tensor], Tensor]
_PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}


def _forward(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    return activation(gate) * up


def _backward(grad: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    activated, pull_back, *_ = torch.func.vjp(activation, gate)
    return pull_back(grad * up)[0], grad * activated


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: Activation) -> Any:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        if isinstance(gate, FakeTensor):
            return stand_in([gate, up], gate.shape, gate.dtype)
        return compiled(_forward, gate, up, activation)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        if isinstance(gate, FakeTensor):
            return stand_in([*grads, gate, up], gate.shape, gate.dtype), stand_in(grads, up.shape, up.dtype), None
        return (*compiled(_backward, grads[0].contiguous(), gate, up, ctx.activation), None)


def _without_weights(module: nn.Module) -> Any:
    """Its three layers become functions that tell them apart."""
    return twin_of(module, gate_proj=torch.clone, up_proj=partial(torch.flip, dims=[-1]), down_proj=torch.neg)


def _is_gated(module: Any) -> bool:
    """By what its own code gives, on values large enough for any clamp to show."""
    if {name for name, _ in module.named_children()} != _PARTS or list(module.act_fn.parameters()):
        return False
    x = torch.linspace(-90, 110, 64)[None, None] ** 3 / 1e4
    try:
        return torch.allclose(type(module).forward(_without_weights(module), x), -module.act_fn(x) * x.flip(-1))
    except Exception:
        return False


class GatedMlp(Fusion):
    """Takes over each module that computes down(act(gate(x)) · up(x))."""

    name = "gated MLP"

    def attach(self, model: Any) -> bool:
        self.kinds: dict[tuple[type, type, int], Any] = {}
        for module in filter(_is_gated, outside_towers(model)):
            kind = type(module), type(module.act_fn), module.gate_proj.out_features
            # One activation for all of a kind, so that it is compiled once.
            first = self.kinds.setdefault(kind, _without_weights(module))
            wrap_forward(module, self._forward, module, first.act_fn.forward)
        return bool(self.kinds)

    def _forward(self, module: Any, activation: Activation, plain: Callable[..., Any], x: Tensor) -> Any:
        if not self.on:
            return plain(x)
        gate, up = module.gate_proj(x), module.up_proj(x)
        rows = (each.reshape(-1, each.shape[-1]) for each in (gate, up))
        return module.down_proj(_Gated.apply(*rows, activation).view(gate.shape))

    def trials(self, device: torch.device, dtype: torch.dtype) -> Iterator[Trial]:
        for (_, _, width), twin in self.kinds.items():
            x = torch.randn(1, TRIAL_TOKENS[device.type], width, device=device, dtype=dtype, requires_grad=True)
            plain = partial(type(twin).forward, twin)
            yield differentiated(partial(self._forward, twin, twin.act_fn.forward, plain, x), [x], dtype)
