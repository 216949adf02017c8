"""QLoRA on a checkpoint that is stored in MXFP4 or FP8. Rounding it again would lose quality, so it is held as it is.

Loading dequantises each weight, so that transformers' rules can rename and fuse it. These layers pack it again, to the
very values that it had. The layers that the checkpoint has in 16 bits stay so.
"""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from launcher.models.loading.prequantized import stored_format
from launcher.models.quantize import FORMATS, QuantizedLinear
from launcher.spec.schema import Spec

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_BLOCK = 32
_PACKED_AT_ONCE = 2**22  # as each takes several times its size meanwhile


def _row_parts(matrix: Tensor) -> tuple[Tensor, ...]:
    return matrix.split(max(1, _PACKED_AT_ONCE // matrix.shape[1]))


@cache
def _pairs(dtype: torch.dtype, device: torch.device) -> Tensor:
    """The two numbers of each byte, the low one first."""
    numbers = [sign * each for sign in (1, -1) for each in _E2M1]
    return torch.tensor([[low, high] for high in numbers for low in numbers], dtype=dtype, device=device)


class Mxfp4Linear(QuantizedLinear):
    """Each 32 weights take 16 bytes, and one more for their power of two."""

    bits, scale_bytes_per_weight, decoding_kernels, only_experts = 4.25, 0.0, 4, True

    def quantize(self, weight: Tensor, scales: Tensor | None) -> Tensor:
        levels, parts = torch.tensor(_E2M1, device=weight.device), []
        for rows in _row_parts(weight):
            blocks = rows.float().view(-1, _BLOCK)
            # It makes the largest 4 or 6. Where the file had a smaller one, doubling leaves every number exact.
            exponents = (torch.frexp(blocks.abs().amax(dim=1, keepdim=True)).exponent + 124).clamp(1, 254)
            sizes = blocks.abs() / (exponents << 23).view(torch.float32)
            codes = torch.bucketize(sizes, (levels[1:] + levels[:-1]) / 2) + 8 * (blocks < 0)
            parts.append(torch.cat([codes[:, 0::2] + 16 * codes[:, 1::2], exponents], dim=1).to(torch.uint8))
        return torch.cat(parts)

    def rows(self, start: int, stop: int) -> Tensor:
        blocks = self.data().view(self.out_features, -1, _BLOCK // 2 + 1)[start:stop].int()
        numbers = functional.embedding(blocks[..., :-1], _pairs(self.compute_dtype, blocks.device)).flatten(2)
        return numbers.mul_((blocks[..., -1:] << 23).view(torch.float32)).flatten(1)


class Fp8Linear(QuantizedLinear):
    """With the checkpoint's own scales, be they for the whole matrix, each row or each block."""

    bits, scale_bytes_per_weight, decoding_kernels, needs_scales = 8, 4 / 128**2, 2, True

    def quantize(self, weight: Tensor, scales: Tensor | None) -> Tensor:
        assert scales is not None
        changes = (scales[:, 1:] != scales[:, :-1]).any(dim=0).nonzero().flatten() + 1
        by_block = scales[:, :: math.gcd(self.in_features, *changes.tolist())]
        self.scales, self.row_scales = (
            each.to(weight.device) for each in by_block.unique_consecutive(dim=0, return_inverse=True)
        )
        parts = []
        for rows, own in zip(_row_parts(weight), _row_parts(scales), strict=True):
            # 16 bits are far finer than FP8, so the nearest code is the stored one.
            codes = (rows / own.to(rows.device)).nan_to_num(0).clamp(-448, 448)
            parts.append(codes.to(torch.float8_e4m3fn).view(torch.uint8))
        return torch.cat(parts)

    def rows(self, start: int, stop: int) -> Tensor:
        codes = self.data().view(torch.float8_e4m3fn).view(self.out_features, self.scales.shape[1], -1)[start:stop]
        return codes.to(self.compute_dtype).mul_(self.scales[self.row_scales[start:stop], :, None]).flatten(1)


KEPT: dict[str, type[QuantizedLinear]] = {"MXFP4": Mxfp4Linear, "FP8": Fp8Linear}


def kept_format(spec: Spec, config: Any) -> str | None:
    """The model's own, where the run holds it so. Its base then has the values that plain LoRA's has."""
    stored = stored_format(config)
    return stored if spec.method == "qlora" and spec.model.as_stored and stored in KEPT else None


def quantized_as(spec: Spec, kept: str | None) -> type[QuantizedLinear] | None:
    return KEPT[kept] if kept else FORMATS.get(spec.method)


def quantized_apart(spec: Spec) -> dict[str, type[QuantizedLinear] | None]:
    """A reference or a teacher that is another model."""
    method = spec.chosen_objective.reference_method or (
        spec.method if spec.needs_reference and spec.frozen_model else None
    )
    return {"reference": FORMATS.get(method)} if method else {}
