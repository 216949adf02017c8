"""A language model's micro-batch: sequences packed end to end, or padded to one length."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from launcher.data.examples import Tokens


class Batch(TypedDict):
    """What an objective's `loss` gets. A row format adds its own fields, each under its name."""

    inputs: dict[str, Tensor]
    """The model's arguments: (1, tokens) when packed, and (sequences, longest) when padded."""
    positions: Tensor
    """(targets,): where the head reads the hidden states, counted over the flattened batch."""
    targets: Tensor
    """(targets,): the token to predict at each of those."""
    lengths: list[int]
    """Of each sequence. A pair's chosen and rejected alternate."""
    shared: list[int]
    """Of each sequence: the tokens before those, which it reads from the last sequence that has none."""
    target_counts: list[int]
    """Of each sequence. `values.split(target_counts)` turns a value for each target into a tensor for each sequence."""
    count: int
    """What the loss is a mean over: targets, pairs or labelled rows."""
    labels: NotRequired[Tensor]
    """(examples,): the number of each one's class, or 1 for a good response."""
    in_response: NotRequired[Tensor]
    """(targets,): where an objective trains prompts too, which targets are a response's."""
    sampled_logprobs: NotRequired[Tensor]
    """(targets,): what the sampler gave each, or NaN where it is not a sample."""
    advantages: NotRequired[Tensor]
    """(targets,): of each one's rollout."""
    token_weights: NotRequired[Tensor]
    """(targets,): what turns a mean over the trained tokens into the mean that `rl.loss` asks for."""
    context_slice: NotRequired["ContextSlice"]
    """Under context parallelism, `inputs`, `positions` and `targets` hold only this rank's slice."""


class ContextSlice(TypedDict):
    """Where one rank's tokens lie in a pack that several ranks share."""

    padding: int
    """Tokens added to the whole pack, so that it divides among the ranks."""
    real_tokens: int
    """Those of this slice that are not padding."""
    targets_before: int
    """Those that earlier ranks have."""


def collate(sequences: Sequence[Tokens], packed: bool) -> Batch:
    """Each token in a loss mask becomes a target, which is predicted from the position before it."""
    shared = [sequence.shared if packed else 0 for sequence in sequences]
    sequences = [Tokens(each.ids[at:], each.loss_mask[at:]) for each, at in zip(sequences, shared, strict=True)]
    lengths = [len(sequence.ids) for sequence in sequences]
    width = max(lengths)

    def flattened(arrays: Sequence[Any]) -> Any:
        return np.concatenate([array if packed else np.pad(array, (0, width - len(array))) for array in arrays])

    ids = flattened([sequence.ids for sequence in sequences]).astype(np.int64)
    target_places = np.flatnonzero(flattened([sequence.loss_mask for sequence in sequences]))
    if packed:
        places = [at + np.arange(length) for at, length in zip(shared, lengths, strict=True)]
        inputs = {"input_ids": ids[None], "position_ids": flattened(places)[None]}
    else:
        is_real = np.arange(width) < np.array(lengths)[:, None]
        inputs = {"input_ids": ids.reshape(-1, width), "attention_mask": is_real.astype(np.int64)}
    return Batch(
        inputs={name: torch.tensor(array) for name, array in inputs.items()},
        positions=torch.tensor(target_places - 1),
        targets=torch.tensor(ids[target_places]),
        lengths=lengths,
        shared=shared,
        target_counts=[int(sequence.loss_mask.sum()) for sequence in sequences],
        count=len(target_places),
    )
