"""The gradient norm, exact enough not to depend on how tensors are sharded."""

import torch
from torch import Tensor

from launcher.compat.torch import foreach_norm

_ROW = 4096


def _squares_on_cpu(tensor: Tensor) -> Tensor:
    """torch's CPU kernel keeps a running sum in fp32, which is off by 1e-4 after a few million elements."""
    flat = tensor.reshape(-1)
    rows, rest = flat.split([len(flat) - len(flat) % _ROW, len(flat) % _ROW])
    # In slabs, since a 16-bit tensor is cast whole first.
    slabs = [*rows.view(-1, _ROW).split(_ROW // 16), rest[None]]
    return torch.cat([torch.linalg.vector_norm(each, dim=1, dtype=torch.float32) for each in slabs]).double().square()


def sum_of_squares(tensors: list[Tensor]) -> Tensor:
    """In fp64, on the tensors' device."""
    large = [each for each in tensors if each.is_cpu and each.numel() > 16 * _ROW]
    others = [each for each in tensors if not each.is_cpu or each.numel() <= 16 * _ROW]
    squares = [_squares_on_cpu(each) for each in large]
    if others:
        squares.append(torch.stack(foreach_norm(others, 2, dtype=torch.float32)).double().square())
    return torch.cat(squares).sum()
