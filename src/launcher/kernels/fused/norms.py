"""RMSNorm as one kernel each way, which keeps only its input."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from launcher.compat.torch import FakeTensor
from launcher.kernels.fused.base import TRIAL_TOKENS, Fusion, Trial, compiled, differentiated, twin_of
from launcher.models.forward import wrap_forward
from launcher.models.towers import outside_towers
from launcher.models.work import stand_in


class _Form(NamedTuple):
    eps: float
    offset: int
    """1 where the stored weight is the scale less one, as in Gemma."""
    promotes: bool
    """Whether an fp32 weight makes the output fp32."""


def _forward(x: Tensor, weight: Tensor, eps: float, offset: int, dtype: torch.dtype) -> Tensor:
    x = x.float()
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * (weight.float() + offset)).to(dtype)


def _backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float, offset: int, trained: bool) -> Any:
    # With r = 1/rms(x), n = x·r and g the gradient of n: ∂n_i/∂x_j = r·(δ_ij - n_i·n_j/width), so
    # the gradient of x is r·(g - n·mean(g·n)).
    scale = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
    normed, grad_normed = x * scale, grad * (weight.float() + offset)
    grad_input = scale * (grad_normed - normed * (grad_normed * normed).mean(-1, keepdim=True))
    return grad_input.to(x.dtype), (grad * normed).sum(0).to(weight.dtype) if trained else None


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, form: _Form) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.form, dtype = form, torch.promote_types(x.dtype, weight.dtype) if form.promotes else x.dtype
        if isinstance(x, FakeTensor):
            return stand_in([x], x.shape, dtype)
        return compiled(_forward, x, weight, form.eps, form.offset, dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), trained = ctx.saved_tensors, ctx.needs_input_grad[1]
        if isinstance(x, FakeTensor):
            grad_weight = stand_in([x, *grads], weight.shape, weight.dtype) if trained else None
            return stand_in([x, *grads], x.shape, x.dtype), grad_weight, None
        return (*compiled(_backward, grads[0].contiguous(), x, weight, ctx.form.eps, ctx.form.offset, trained), None)


def _width(module: nn.Module) -> int | None:
    own = dict(module.named_parameters())
    is_norm = "RMSNorm" in type(module).__name__ and own.keys() == {"weight"} and own["weight"].ndim == 1
    return len(own["weight"]) if is_norm else None


def _form_of(module: nn.Module, width: int) -> _Form | None:
    """By what its own code gives for a few rows, one of them small enough for eps to count."""
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(2, width, generator=generator), torch.randn(width, generator=generator)
    x[0] *= 1e-3
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    plain = partial(type(module).forward, twin_of(module, weight=weight))
    try:
        expected, promotes = plain(x), plain(x.bfloat16()).dtype == torch.float32
    except Exception:  # such as one that needs a gate
        return None
    forms = [_Form(float(eps), offset, promotes) for offset in (0, 1) if eps]
    return next(
        (each for each in forms if torch.allclose(_forward(x, weight, *each[:2], x.dtype), expected, atol=1e-5)), None
    )


class Norms(Fusion):
    """Takes over each module whose own code gives what an RMSNorm does."""

    name = "norms"

    def attach(self, model: Any) -> bool:
        self.kinds: dict[tuple[type, int, str], tuple[nn.Module, _Form | None]] = {}
        for module in outside_towers(model):
            if width := _width(module):
                if (kind := (type(module), width, module.extra_repr())) not in self.kinds:
                    self.kinds[kind] = twin_of(module), _form_of(module, width)
                if form := self.kinds[kind][1]:
                    wrap_forward(module, self._forward, module, form)
        return any(form for _, form in self.kinds.values())

    def _forward(self, module: Any, form: _Form, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.on or len(args) != 1 or kwargs:
            return plain(*args, **kwargs)
        x = args[0]
        return _RmsNorm.apply(x.reshape(-1, x.shape[-1]).contiguous(), module.weight, form).view(x.shape)

    def trials(self, device: torch.device, dtype: torch.dtype) -> Iterator[Trial]:
        for (_, width, _), (module, form) in self.kinds.items():
            if form:
                x = torch.randn(1, TRIAL_TOKENS[device.type], width, device=device, dtype=dtype, requires_grad=True)
                twin = twin_of(module, weight=torch.randn(width, device=device, dtype=dtype, requires_grad=True))
                run = partial(self._forward, twin, form, partial(type(module).forward, twin), x)
                yield differentiated(run, [x, twin.weight], dtype)
