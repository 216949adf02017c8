"""Drawing tokens so that the same seed gives the same token on any hardware, in any batch.

A draw takes the largest of the log-probabilities plus Gumbel noise. Rounding changes that only where the two best are
within rounding of each other. Inverting the cumulative sum would not do: rounding shifts it by more than a rare token's
whole probability. The noise comes from the host, as devices' generators differ. To need little of it, a draw first
picks one of √V blocks of the vocabulary, and then a token in that block.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


def _gumbel(seed: Sequence[int], count: int) -> np.ndarray:
    # NumPy promises that a bit generator's raw stream never changes.
    uniform = ((np.random.PCG64(list(seed)).random_raw(count) >> np.uint64(12)) + 0.5) / 2**52
    return np.asarray(-np.log(-np.log(uniform)), dtype=np.float32)


def draw(
    logits: Tensor, temperature: float, seeds: Sequence[Sequence[int]], barred: Sequence[int] = ()
) -> tuple[Tensor, Tensor]:
    """From (rows, vocabulary) in fp32 to each row's token and its log-probability.

    A `barred` token is never drawn. It keeps its share of the probability, as it does for the trainer.
    """
    rows, side = len(logits), math.isqrt(logits.shape[1] - 1) + 1
    noise = torch.from_numpy(np.stack([_gumbel(seed, 2 * side) for seed in seeds])).to(logits.device)
    padded = functional.pad(logits, (0, side * side - logits.shape[1]), value=-math.inf)
    blocks = padded.div_(temperature).view(rows, side, side)
    of_barred = padded[:, list(barred)]
    padded[:, list(barred)] = -math.inf
    block_weights = blocks.logsumexp(dim=2)
    block = (block_weights + noise[:, :side]).argmax(dim=1)
    inside = blocks[torch.arange(rows, device=logits.device), block]
    place = (inside + noise[:, side:]).argmax(dim=1)
    total = torch.cat([block_weights, of_barred], dim=1).logsumexp(dim=1)
    return block * side + place, inside.gather(1, place[:, None])[:, 0] - total
