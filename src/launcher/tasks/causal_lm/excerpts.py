"""Running the live model on a few short excerpts of the training examples, under whatever strategy holds it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from launcher.data.batch import Batch, collate
from launcher.data.examples import Example, Tokens
from launcher.data.media.samples import short_sample
from launcher.plan.estimate.memory import EXCERPT_TOKENS, EXCERPTS
from launcher.results.outputs import Outputs
from launcher.results.proof import significant_bits
from launcher.tasks.causal_lm.task import CausalLM

if TYPE_CHECKING:
    from launcher.train.strategies.base import Strategy


def excerpts(examples: Sequence[Example], length: int) -> list[NDArray[np.int32]]:
    """The start and the trained end of examples from all over the data. Short ones are joined, so none is padded."""
    found = []
    for number in range(EXCERPTS):
        index, ids = number * len(examples) // EXCERPTS, np.empty(0, np.int32)
        while len(ids) < length:
            sequences = examples[index].sequences
            sequence = sequences[number % len(sequences)].without_media()
            end = max(np.flatnonzero(sequence.loss_mask), default=len(sequence.ids)) + 1  # a prompt has no targets
            ids = np.concatenate([sequence.ids[:end], ids])
            index = (index + 1) % len(examples)
        found.append(np.concatenate([ids[: length // 3], ids[length // 3 - length :]]))
    return found


def _outputs_with_media(task: CausalLM, run: Callable[[Batch], torch.Tensor]) -> dict[str, Any]:
    """On a made-up image or recording, so that none of the user's is kept. The text behind it is what is compared."""
    assert task.media
    encoder, kinds = task.media.encoder, task.spec.model.media
    sample = short_sample(kinds)
    prompt = sample.tokens(encoder)
    loss_mask = np.arange(len(prompt.ids)) >= prompt.media[-1].end
    if encoder.scored:
        loss_mask = encoder.scored.last_token(prompt.ids)
    batch = task.media.collator([prompt._replace(loss_mask=loss_mask)])
    batch["positions"] = task.head.read_positions(batch["positions"])
    values = run(batch).float().flatten().tolist()
    return {"kinds": kinds, "text": encoder.chat.prompt(sample.messages), "ids": prompt.ids.tolist(), "values": values}


def record_outputs(task: CausalLM, strategy: Strategy) -> Outputs:
    """Every rank runs the same excerpts, which keeps sharded ones in step."""
    plan, head = strategy.plan, task.head
    length = max(2, min(EXCERPT_TOKENS, max(summary.longest for summary in task.corpus.summaries)))
    sequences = [Tokens(ids, head.fullest_mask(length)) for ids in excerpts(task.examples("train"), length)]
    at_once = max(1, min(rank.micro_batch_tokens for rank in plan.ranks) // length)

    values: list[Any] = []
    with strategy.computing(head.outputs) as run:
        for start in range(0, len(sequences), at_once):
            chosen = sequences[start : start + at_once]
            batch = collate(chosen, packed=not task.pads)
            batch["positions"] = head.read_positions(batch["positions"])
            values += run(task.context.split(batch) if task.context else batch).float().view(len(chosen), -1).tolist()
        with_media = _outputs_with_media(task, run) if task.media else None
    return Outputs([each.ids.tolist() for each in sequences], values, significant_bits(plan), with_media)
