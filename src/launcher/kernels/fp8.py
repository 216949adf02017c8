"""Linear layers whose three products run in FP8: the output, and the gradients of the input and of the weight.

Weights stay as they are held, and each matrix is scaled by rows and rounded just before its product, as torchao's
rowwise recipe does. torchao's own layer would keep a gathered weight until the backward pass, and takes no quantised
one. Each token has its own scale, so its outputs do not depend on what shares its micro-batch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from launcher.compat.torch import FakeTensor, scaled_mm
from launcher.kernels.fused.base import compiled
from launcher.models.work import Work, count, stand_in

MULTIPLE = 16
"""Of the sizes that the kernel takes."""
_FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_FP8).max
_TOLERANCE = 0.07  # its rounding alone gives about 4%

Rounded = tuple[Tensor, Tensor]
"""A matrix in FP8, and a column of what to multiply its rows by."""


def _round(matrix: Tensor) -> Rounded:
    largest = matrix.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-30)
    # Not a power of two. One in 16 of a bf16 checkpoint's weights would then lie halfway between two FP8 values, and
    # jump at the least update. The passes would see far more training than the weights have had.
    scales = largest / _LARGEST
    return (matrix.float() / scales).clamp(-_LARGEST, _LARGEST).to(_FP8).contiguous(), scales.contiguous()


def _rounded(matrix: Tensor) -> Rounded:
    """Laid out by rows, whatever `matrix` is."""
    if isinstance(matrix, FakeTensor):  # two readings: for the largest values, and then for the cast
        scales = stand_in([matrix], (len(matrix), 1), torch.float32)
        return stand_in([matrix], matrix.shape, _FP8), scales
    rounded: Rounded = compiled(_round, matrix) if matrix.is_cuda else _round(matrix.detach())
    return rounded


def _product(left: Rounded, right: Rounded, dtype: torch.dtype) -> Tensor:
    """left · rightᵀ"""
    if isinstance(left[0], FakeTensor):  # twice the rate, and so half of the work
        count(Work(products=left[0].numel() * len(right[0]), kernels=1))
        return left[0].new_empty(len(left[0]), len(right[0]), dtype=dtype)
    with torch.autocast(left[0].device.type, enabled=False):
        given = torch.bfloat16 if left[0].is_cuda else dtype  # a card's kernel has no other
        return scaled_mm(left[0], right[0].T, left[1], right[1].view(1, -1), out_dtype=given).to(dtype)


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    return _product(_rounded(grad), _rounded(weight.to(grad.dtype).T), grad.dtype)


def _weight_gradient(grad: Tensor, rows: Tensor) -> Tensor:
    if spare := -len(rows) % MULTIPLE:  # this product sums over the tokens
        grad, rows = (functional.pad(each, (0, 0, 0, spare)) for each in (grad, rows))
    return _product(_rounded(grad.T), _rounded(rows.T), grad.dtype)


class _Linear(torch.autograd.Function):
    """A frozen weight is looked up again for the backward pass: it may be sharded or packed."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, trained: Tensor | None, layer: Any) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(*(() if trained is None else (rows, trained)))
        weight = layer.weight if trained is None else trained
        return _product(_rounded(rows), _rounded(weight.to(rows.dtype)), rows.dtype)  # as FSDP would hand it over

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        rows, weight = ctx.saved_tensors or (None, ctx.layer.weight)
        of_input = input_gradient(grads[0], weight) if ctx.needs_input_grad[0] else None
        return of_input, None if rows is None else _weight_gradient(grads[0], rows), None


def linear(layer: Any, x: Tensor) -> Tensor:
    device = x.device.type
    x = x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x
    trained = layer.weight if isinstance(layer, nn.Linear) and layer.weight.requires_grad else None
    outputs: Tensor = _Linear.apply(x.reshape(-1, x.shape[-1]), trained, layer)
    outputs = outputs if layer.bias is None else outputs + layer.bias.to(outputs.dtype)
    return outputs.view(*x.shape[:-1], outputs.shape[-1])


def fault(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the products are not those of a plain layer here, within FP8's rounding."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        layer, x = nn.Linear(128, 64, device=device, dtype=dtype), torch.randn(50, 128, device=device, dtype=dtype)
        grad = torch.randn(50, 64, device=device, dtype=dtype)

    def results(run: Callable[[Tensor], Tensor]) -> list[Tensor]:
        outputs = run(x.requires_grad_())
        return [each.float() for each in (outputs.detach(), *torch.autograd.grad(outputs, [x, layer.weight], grad))]

    pairs = zip(results(lambda rows: linear(layer, rows)), results(layer), strict=True)
    error = max(float(((ours - plain).norm() / plain.norm()).nan_to_num(1)) for ours, plain in pairs)
    return f"its products differ from the plain ones by {error:.0%}" if error > _TOLERANCE else None
