"""A frozen layer and its adapter in one step. The update is added, and scaled, inside its matrix products."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.compat.torch import foreach_copy_
from launcher.kernels.fused.base import TRIAL_TOKENS, Fusion, Trial, differentiated, twin_of
from launcher.models.forward import is_wrapped, wrap_forward
from launcher.models.quantize import is_linear, is_transposed


def _cast(tensors: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    """In one kernel."""
    if tensors[0].dtype == dtype:
        return tensors
    casts = [torch.empty_like(each, dtype=dtype) for each in tensors]
    foreach_copy_(casts, list(tensors))
    return casts


def _scaled_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    return left.new_empty(len(left), right.shape[1]).addmm_(left, right, beta=0, alpha=scale)


class _Adapted(torch.autograd.Function):
    """y = x·Wᵀ + s·(d·Aᵀ)·Bᵀ, with d for x after dropout. W is looked up each time: it may be sharded or packed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dropped: Tensor | None, a: Tensor, b: Tensor, base: Any, scale: float) -> Tensor:
        ctx.base, ctx.scale, ctx.dtype, ctx.has_dropout = base, scale, a.dtype, dropped is not None
        (a, b), seen = _cast([a, b], x.dtype), x if dropped is None else dropped
        ctx.save_for_backward(seen, narrow := seen @ a.T, a, b)
        outputs: Tensor = base(x).detach()
        return outputs.addmm_(narrow, b.T, alpha=scale)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (seen, narrow, a, b), grad = ctx.saved_tensors, grads[0]
        grad_narrow = _scaled_product(grad, b, ctx.scale)
        grad_a, grad_b = _cast([grad_narrow.T @ seen, _scaled_product(grad.T, narrow, ctx.scale)], ctx.dtype)
        if not ctx.needs_input_grad[0]:
            return None, None, grad_a, grad_b, None, None
        grad_x = vars(ctx.base).get("input_gradient", torch.mm)(grad, ctx.base.weight.to(grad.dtype))
        if ctx.has_dropout:
            return grad_x, grad_narrow @ a, grad_a, grad_b, None, None
        return grad_x.addmm_(grad_narrow, a), None, grad_a, grad_b, None, None


def _is_plain(layer: Any) -> bool:
    base = layer.get_base_layer()
    is_untouched = not is_wrapped(layer) and not any(layer.use_dora.values())
    return is_untouched and is_linear(base) and not is_transposed(base)


class Lora(Fusion):
    """Takes over peft's plain LoRA layers. It compiles nothing, so it serves on a CPU too."""

    name, compiles = "LoRA", False

    def attach(self, model: Any) -> bool:
        self.layers = list(filter(_is_plain, model.adapted))
        for layer in self.layers:
            wrap_forward(layer, self._forward, layer)
        return bool(self.layers)

    def _forward(self, layer: Any, plain: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
        (name,) = layer.active_adapters
        if not self.on or args or kwargs or name not in layer.lora_A:
            return plain(x, *args, **kwargs)
        device, dropout = x.device.type, layer.lora_dropout[name]
        x = x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x
        rows = x.reshape(-1, x.shape[-1])
        dropped = dropout(rows) if isinstance(dropout, nn.Dropout) and dropout.training else None
        weights = layer.lora_A[name].weight, layer.lora_B[name].weight
        outputs = _Adapted.apply(rows, dropped, *weights, layer.base_layer, layer.scaling[name])
        return outputs.view(*x.shape[:-1], outputs.shape[-1])

    def trials(self, device: torch.device, dtype: torch.dtype) -> Iterator[Trial]:
        layer = self.layers[0]
        (name,), inputs, outputs = layer.active_adapters, layer.in_features, layer.out_features
        a, b = (nn.Linear(*shape, False, device) for shape in ((inputs, layer.r[name]), (layer.r[name], outputs)))
        base = nn.Linear(inputs, outputs, True, device, dtype).requires_grad_(False)
        twin = twin_of(layer, base_layer=base, lora_A={name: a}, lora_B={name: b}, lora_dropout={name: nn.Identity()})
        x = torch.randn(1, TRIAL_TOKENS[device.type], inputs, device=device, dtype=dtype, requires_grad=True)
        run = partial(self._forward, twin, partial(type(layer).forward, twin), x)
        yield differentiated(run, [x, a.weight, b.weight], dtype)
