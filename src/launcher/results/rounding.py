"""Rounding trained weights to 16 bits without losing the training.

An update is often smaller than the gap between two 16-bit values, as DPO's are. A base's weights lie exactly on such
values, so rounding to the nearest gives the base again. Stochastic rounding keeps the update on average, and a layer's
output is a sum over thousands of weights.
"""

from functools import cache

import torch
from torch import Tensor

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
_PERIOD = 4_194_301  # a prime, so that the noise lines up with no matrix's rows


@cache
def _noise(bits: int) -> Tensor:
    """Seeded, so that a checkpoint always gives the same export."""
    return torch.randint(2**bits, (_PERIOD,), generator=torch.Generator().manual_seed(0), dtype=torch.int32)


def stochastically_rounded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    if weight.dtype != torch.float32 or dtype not in _DROPPED_BITS:
        return weight.to(dtype)
    bits, rounded = _DROPPED_BITS[dtype], torch.empty(weight.shape, dtype=dtype)
    for part, target in zip(weight.flatten().split(_PERIOD), rounded.view(-1).split(_PERIOD), strict=True):
        # Noise in the dropped bits carries into the kept ones as often as those bits are large.
        carried = part.view(torch.int32) + _noise(bits)[: len(part)]
        target.copy_(carried.bitwise_and_(-(2**bits)).view(torch.float32))
    return rounded
