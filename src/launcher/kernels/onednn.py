"""Linear layers on a CPU where no gradient is taken: a sampler's, and a frozen tower's.

On a few dozen rows, torch's default spends half its time repacking weights. On AMD's cores it is slower at any size.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from launcher.models.forward import wrap_forward

_FEWEST_ROWS = 4  # below which the default is faster
_NARROWEST = 128  # an adapter's product is too small to pay for the conversions


def _forward(plain: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if x.dtype != torch.float32 or torch.is_autocast_enabled("cpu") or x.shape[:-1].numel() < _FEWEST_ROWS:
        return plain(x)
    return plain(x.to_mkldnn()).to_dense()


def use_onednn(modules: Iterable[nn.Module]) -> None:
    if torch.backends.mkldnn.is_available():
        for layer in modules:
            if type(layer) is nn.Linear and min(layer.in_features, layer.out_features) >= _NARROWEST:
                wrap_forward(layer, _forward)
