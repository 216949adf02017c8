"""Running a layer that treats each token alone, such as an MLP, on a few tiles of the tokens in turn."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from launcher.compat.torch import FakeTensor
from launcher.models.blocks import TILES, find_blocks
from launcher.models.forward import wrap_forward
from launcher.models.towers import outside_towers
from launcher.transforms.base import Transform

_MLP_NAMES = ("mlp", "feed_forward", "ffn", "block_sparse_moe", "shared_mlp", "moe")


def find_mlps(model: nn.Module) -> list[nn.Module]:
    """By the names that transformers gives them. The probe checks that they can be tiled."""
    outside = set(outside_towers(model))
    blocks = [block for block in find_blocks(model).values() if block in outside]
    return [child for block in blocks for name, child in block.named_children() if name in _MLP_NAMES]


def _in_tiles(forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Each tile keeps only its input, and is computed again in its own backward pass."""
    *leading, width = hidden_states.shape
    rows = hidden_states.reshape(*[1] * (len(leading) - 1), -1, width)
    count = rows.shape[-2]
    if count < TILES:
        rows = functional.pad(rows, (0, 0, 0, TILES - count))
    # One `split` has one backward step, where slices would each make a gradient of the whole size.
    tiles = rows.split([(rows.shape[-2] + index) // TILES for index in range(TILES)], dim=-2)
    # The planner's tensors are fake. Its peaks are in the first and last tile, and the others need only take up room.
    real = (tiles[0], tiles[-1]) if isinstance(rows, FakeTensor) else tiles
    results = [checkpoint(forward, tile, *args, use_reentrant=False, **kwargs) for tile in real]
    is_bare = isinstance(results[0], Tensor)  # some MLPs also return their router's scores, which no block reads
    parts = [result if is_bare else result[0] for result in results]
    if len(parts) < TILES:
        parts[1:1] = [
            tile[..., :1].to(parts[0].dtype).repeat_interleave(parts[0].shape[-1], -1) for tile in tiles[1:-1]
        ]
    joined = torch.cat(parts, dim=-2)
    outputs = (joined[..., :count, :] if count < TILES else joined).reshape(*leading, -1)
    return outputs if is_bare else (outputs, *[None] * (len(results[0]) - 1))


def tile(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        wrap_forward(module, _in_tiles)


class Tiling(Transform):
    """`memory.tiled_mlp`: an MLP's wide activations exist for one tile at a time."""

    def apply(self, model: nn.Module) -> None:
        tile(self.settings.tiled)
