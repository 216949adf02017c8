"""Tracing a model whose shapes follow from the values of its inputs, as a tower's follow from an image's grid."""

from typing import Any

import torch
from torch import Tensor

from launcher.compat.torch import FakeTensor, TorchDispatchMode, tree_leaves, unset_fake_temporarily

_MOST_FLOATS, _MOST_OTHERS = 2**16, 2**24


def _is_small(tensor: Tensor, at_least: int) -> bool:
    return tensor.numel() <= max(at_least, _MOST_FLOATS if tensor.is_floating_point() else _MOST_OTHERS)


def _is_known_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool and not isinstance(index, FakeTensor)


class KnownValues(TorchDispatchMode):
    """Enter it inside fake mode, and give the model real inputs.

    Whatever follows from those alone is really worked out, so the model can branch on it and count with it. All that
    touches a weight stays fake, and so does anything much larger than its inputs, such as a mask over a long sequence.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if any(isinstance(each, FakeTensor) for each in tensors):
            return self._on_fakes(func, args, kwargs)
        if self._is_cheap(func, args, kwargs, max((each.numel() for each in tensors), default=0)):
            with unset_fake_temporarily():
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def _is_cheap(self, func: Any, args: Any, kwargs: Any, largest_input: int) -> bool:
        if func.is_view or func.overloadpacket.__name__.endswith("_"):
            return True
        try:
            outputs = tree_leaves(func(*args, **kwargs))
        except RuntimeError:  # its shape depends on the values
            return True
        return all(_is_small(each, 2 * largest_input) for each in outputs if isinstance(each, Tensor))

    def _on_fakes(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.overloadpacket.__name__.endswith("_") and isinstance(args[0], Tensor):
            return func(*args, **kwargs) if isinstance(args[0], FakeTensor) else args[0]
        if func is torch.ops.aten.index.Tensor and any(map(_is_known_mask, args[1])):
            with unset_fake_temporarily():
                indices = [
                    part for each in args[1] for part in (each.nonzero().unbind(1) if _is_known_mask(each) else [each])
                ]
            return func(args[0], indices)
        return func(*args, **kwargs)
