"""The steps of `objective=embed`, by caching gradients.

All the step's texts are embedded with no gradient, a micro-batch at a time and over all ranks. The loss and its
gradient for each embedding then follow from those alone. The step's passes run each text again, and carry that gradient
into the model. So the negatives are the whole step's, and memory is that of one micro-batch.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from launcher.data.examples import Example, Tokens
from launcher.data.formats.retrieval import texts_of
from launcher.data.step_sources.base import Selection, StepSource, Worker

_ANCHORS_AT_ONCE = 256


class Texts(NamedTuple):
    """Some rows' texts. Candidates are the rows' positives in order, and then all their negatives."""

    unique: list[Example]
    """Each is embedded once, however many rows have it."""
    anchors: Tensor
    candidates: Tensor
    """Places in `unique`."""
    anchor_words: Tensor
    candidate_words: Tensor
    """Texts with the same words have the same number, whatever prompt is before them."""


def gather_texts(rows: Sequence[Example]) -> Texts:
    unique: dict[bytes, tuple[int, Example]] = {}
    numbers: dict[int, int] = {}
    by_role: list[list[tuple[int, int]]] = [[], [], []]
    for row in rows:
        for role, (text, key) in enumerate(zip(texts_of(row), row.fields["keys"], strict=True)):
            entry = (len(unique), Example((text,), origin=row.origin))
            place, _ = unique.setdefault(text.ids.tobytes() + text.loss_mask.tobytes(), entry)
            by_role[min(role, 2)].append((place, numbers.setdefault(key, len(numbers))))
    anchors, candidates = torch.tensor(by_role[0]), torch.tensor(by_role[1] + by_role[2])
    return Texts(
        [each for _, each in unique.values()], anchors[:, 0], candidates[:, 0], anchors[:, 1], candidates[:, 1]
    )


def scored(texts: Texts, embeddings: Tensor, temperature: float) -> Iterator[tuple[Tensor, Tensor]]:
    """For some anchors at a time: each candidate's score, and the place of each one's own positive.

    A candidate is no negative if it is the anchor's own text, or if any row pairs the two.
    """
    device, count = embeddings.device, len(texts.anchors)
    words, others = texts.anchor_words.to(device), texts.candidate_words.to(device)
    base, positives = int(max(words.max(), others.max())) + 1, others[:count]
    paired = torch.cat([words * base + positives, positives * base + words, words * base + words])
    for own in torch.arange(count, device=device).split(_ANCHORS_AT_ONCE):
        scores = embeddings[texts.anchors.to(device)[own]] @ embeddings[texts.candidates.to(device)].T / temperature
        is_paired = torch.isin(words[own, None] * base + others, paired)
        yield scores.masked_fill(is_paired.scatter(1, own[:, None], False), -torch.inf), own


def _ranks(scores: Tensor, own: Tensor, words: Tensor) -> Tensor:
    """Of each anchor's positive among the different texts, from 1. A tie counts against it."""
    is_first = torch.zeros(len(words), dtype=torch.bool)
    is_first[np.unique(words.numpy(), return_index=True)[1]] = True
    ahead = (scores >= scores.gather(1, own[:, None])) & is_first.to(scores.device)
    return 1 + ahead.scatter(1, own[:, None], False).sum(dim=1)


class Contrastive(StepSource):
    """`rows` chooses each step's rows, and this gives their texts."""

    def __init__(self, rows: StepSource, is_streamed: bool, sources: dict[str, int]) -> None:
        """`sources` are those of the held-out rows, with how many each has."""
        super().__init__(rows.examples, rows.spec, rows.mixture)
        self.rows, self.is_streamed, self.sources = rows, is_streamed, sources
        self.temperature, self.accuracy = float(self.spec.get("embed.temperature")), 0.0

    @property
    def total_steps(self) -> int:
        return self.rows.total_steps

    @property
    def steps_per_epoch(self) -> int:
        return self.rows.steps_per_epoch

    @property
    def most_examples(self) -> int:
        """By the longest rows, which are likely to have the most negatives."""
        longest = self.examples.take(np.argsort(-self.examples.sizes)[:100])
        return self.rows.most_examples * max(len(each.fields["lengths"]) for each in longest)

    def largest(self) -> Selection:
        length = self.spec.data.max_length
        length = length if self.is_streamed else min(length, int(self.examples.sizes.max()))
        text = Example(
            (Tokens(np.resize(next(iter(self.examples)).sequences[0].ids, length), np.ones(length, np.bool_)),)
        )
        return Selection.of([text] * self.most_examples, [length] * self.most_examples)

    def start(self, worker: Worker) -> None:
        self.worker = worker
        self.rows.start(worker)

    def _embedded(self, rows: Selection) -> tuple[Texts, Tensor]:
        texts = gather_texts(list(rows))
        selection = Selection.of(texts.unique, [each.size for each in texts.unique])
        embeddings = self.worker.outputs(selection, lambda model, batch: model.embeddings(batch))
        return texts, embeddings.to(self.worker.strategy.group.device.torch)

    def step(self, number: int) -> Selection:
        texts, embeddings = self._embedded(self.rows.step(number))
        embeddings.requires_grad_()
        total, hits, count = torch.zeros((), device=embeddings.device), 0, len(texts.anchors)
        for scores, own in scored(texts, embeddings, self.temperature):
            loss = torch.nn.functional.cross_entropy(scores, own, reduction="sum") / count
            loss.backward()
            total, hits = total + loss.detach(), hits + int((scores.argmax(dim=1) == own).sum())
        self.accuracy = hits / count
        assert embeddings.grad is not None
        gradients, step_loss = (
            embeddings.grad.cpu() * len(texts.unique),
            total.cpu(),
        )  # the loop takes a mean over texts
        examples = [
            Example(each.sequences, {"gradient": gradient, "step_loss": step_loss}, each.origin)
            for each, gradient in zip(texts.unique, gradients, strict=True)
        ]
        return Selection.of(examples, [each.size for each in examples])

    def _losses_and_ranks(self, rows: Selection) -> tuple[Tensor, Tensor]:
        texts, embeddings = self._embedded(rows)
        losses, ranks = [], []
        for scores, own in scored(texts, embeddings, self.temperature):
            losses.append(torch.nn.functional.cross_entropy(scores, own, reduction="none"))
            ranks.append(_ranks(scores, own, texts.candidate_words))
        return torch.cat(losses).cpu(), torch.cat(ranks).float().cpu()

    def evaluate(self, held_out: Selection, means: Callable[[Selection], dict[str, float]]) -> dict[str, float]:
        """Each anchor looks for its positive among all the held-out positives and negatives."""
        losses, ranks = self._losses_and_ranks(held_out)
        found = {"loss": losses, "recall_at_1": ranks <= 1, "recall_at_10": ranks <= 10}
        found |= {"mrr_at_10": (ranks <= 10) / ranks, "ndcg_at_10": (ranks <= 10) / (ranks + 1).log2()}
        if self.sources:
            parts = zip(self.sources, losses.split(list(self.sources.values())), strict=False)
            found |= {f"loss/{name}": own for name, own in parts if len(own)}
        return {name: float(values.float().mean()) for name, values in found.items()}

    def losses(self, examples: Selection, each: Callable[[Selection], list[float]]) -> list[float]:
        return self._losses_and_ranks(examples)[0].tolist()

    def trained(self, steps: int) -> Iterator[Selection]:
        return self.rows.trained(steps)

    def metrics(self) -> dict[str, float]:
        return {"accuracy": self.accuracy, **self.rows.metrics()}

    def close(self) -> None:
        self.rows.close()

    def state_dict(self) -> dict[str, Any]:
        return self.rows.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows.load_state_dict(state)
