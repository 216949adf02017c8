"""From a step's examples to this rank's micro-batches, and from the passes over those to means over all ranks.

A task's loss is a sum. Each micro-batch's is weighted by one over the targets of the whole step, on all ranks, before
its backward pass. So the gradient is that of the step's mean, however the step was split.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from launcher.data.micro_batches import MicroBatcher
from launcher.data.step_sources.base import Selection
from launcher.errors import StepFailed
from launcher.models.with_loss import to_device
from launcher.tasks.protocol import Task
from launcher.train.strategies.base import Strategy

Check = Callable[[dict[str, float]], None]
"""Gets a step's means before its update, and may raise to prevent that."""


@dataclass
class MicroBatch:
    """What one rank runs in one forward pass."""

    content: Any
    """On the host until its turn, since the plan leaves room on the device for one."""
    count: int
    """Its targets. A filler, which only keeps ranks in lockstep, has none."""

    @property
    def weight(self) -> float:
        return 1.0 if self.count else 0.0


class _Sums(NamedTuple):
    """What the task's loss returned, added up. They are in one tensor, so that ranks add theirs in one collective."""

    shapes: dict[str, torch.Size]
    values: Tensor
    """The loss first. They stay on the device."""


class Passes:
    """Runs a task's micro-batches under a strategy. Every rank makes the same calls, with the same examples."""

    has_updated = False
    """Set as soon as the weights may begin to change."""

    def __init__(self, task: Task, strategy: Strategy, smallest: int, heartbeat: Callable[[], None]) -> None:
        """`smallest` is the least room that an example takes."""
        self.task, self.strategy, self.group, self.heartbeat = task, strategy, strategy.group, heartbeat
        # Examples are dealt to context groups, whose ranks all take the same ones. Usually a group is one rank.
        context = strategy.plan.context_size
        first_ranks = strategy.plan.ranks[::context]
        self.data_group = self.group.rank // context
        self.shares = [each.share * context for each in first_ranks]
        self.budgets = [each.micro_batch_tokens * context for each in first_ranks]
        two_fit = 2 * smallest <= self.budgets[self.data_group]
        self.fillers = [task.filler()] * (2 if two_fit else 1)  # BatchNorm rejects a batch of one

    def _batcher(self, examples: Selection) -> MicroBatcher:
        return MicroBatcher(examples.costs, self.shares, self.budgets, self.task.pads)

    def filler(self) -> MicroBatch:
        return MicroBatch(self.task.collate(self.fillers), count=0)

    def _collated(self, examples: Selection) -> MicroBatch:
        batch = self.task.collate(list(examples))
        return MicroBatch(batch, int(self.task.count(batch)))

    def micro_batches(self, examples: Selection) -> list[MicroBatch]:
        """This rank's share. All ranks get equally many."""
        own = self._batcher(examples).split()[self.data_group]
        batches, failure = [], None
        try:
            batches = [self._collated(examples.take(places)) if places else self.filler() for places in own]
        except StepFailed as error:
            failure = (error.problem, *error.details)
        if first := next(filter(None, self.group.gather(failure) if self.task.reads_files else [failure]), None):
            raise StepFailed(*first)
        return batches

    def read_ahead(self, examples: Selection) -> None:
        for places in filter(None, self._batcher(examples).split()[self.data_group]):
            self.task.read_ahead(list(examples.take(places)))

    def fullest(self, examples: Selection, most_in_a_step: int) -> MicroBatch:
        """The one that takes the most memory, of all that this rank could get from these examples."""
        own_share = math.ceil(most_in_a_step * self.shares[self.data_group])
        spare = 1 if len(self.shares) > 1 else 0  # ranks are balanced by tokens, so one may get an example more
        places = self._batcher(examples).worst_case(self.data_group, min(own_share + spare, most_in_a_step))
        return self._collated(examples.take(places))

    def _sum_over(self, batches: list[MicroBatch], run: Callable[[MicroBatch, bool], dict[str, Tensor]]) -> _Sums:
        shapes, rows = {}, []
        for index, batch in enumerate(batches):
            is_last = index == len(batches) - 1
            sums = run(
                MicroBatch(to_device(self.task.load(batch.content), self.group.device.torch), batch.count), is_last
            )
            shapes = {name: sums[name].shape for name in ("loss", *sorted(sums.keys() - {"loss"}))}
            rows.append(torch.cat([sums[name].detach().float().flatten() for name in shapes]) * batch.weight)
            self.heartbeat()
        return _Sums(shapes, torch.stack(rows).sum(dim=0, dtype=torch.float64))

    def _metrics(self, shapes: dict[str, torch.Size], means: NDArray[np.float64]) -> dict[str, float]:
        named, start = {}, 0
        for name, shape in shapes.items():
            part = means[start : start + shape.numel()]
            named[name] = part.reshape(shape) if shape else part.item()
            start += shape.numel()
        return self.task.metrics(named)

    def train_step(
        self, batches: list[MicroBatch], weight: float, lr: float, check: Check | None = None
    ) -> tuple[dict[str, float], float]:
        """One optimizer step on `weight` times the summed loss. Returns the weighted sums and the gradient norm."""

        def forward_and_backward(batch: MicroBatch, is_last: bool) -> dict[str, Tensor]:
            return self.strategy.accumulate(batch.content, weight * batch.weight, is_last)

        sums = self._sum_over(batches, forward_and_backward)
        if check:
            check(self._metrics(sums.shapes, np.array(self.group.sum_tensor(sums.values.clone())) * weight))
        self.has_updated = True
        totals, grad_norm = self.strategy.update(sums.values, lr)
        return self._metrics(sums.shapes, np.array(totals) * weight), grad_norm

    def means(self, parts: Iterable[tuple[str | None, Selection]]) -> dict[str, float]:
        """Over all these examples, with no gradient, and the loss under each name. A part is collated at a time."""
        self.strategy.module.eval()
        by_name: dict[str | None, Tensor] = {}
        for name, examples in parts:
            batches = self.micro_batches(examples)
            sums = self._sum_over(batches, lambda batch, _: self.strategy.evaluate(batch.content))
            count = sums.values.new_tensor([sum(batch.count for batch in batches)])
            by_name[name] = by_name.get(name, 0) + torch.cat([sums.values, count])
        totals = np.array(self.group.sum_tensor(torch.stack(list(by_name.values()))))
        self.strategy.end_evaluation()
        self.strategy.module.train()
        *overall, count_over_ranks = totals.sum(axis=0)
        named = {
            f"loss/{name}": float(own[0] / max(own[-1], 1)) for name, own in zip(by_name, totals, strict=True) if name
        }
        return self._metrics(sums.shapes, np.array(overall) / max(count_over_ranks, 1)) | named

    def outputs(self, examples: Selection, function: Callable[[Any, Any], Tensor], alone: bool = False) -> Tensor:
        """What `function(model, batch)` gives for each example, with no gradient. Every rank gets all, on the host."""
        budgets = [1] * len(self.budgets) if alone else self.budgets
        own = MicroBatcher(examples.costs, self.shares, budgets, self.task.pads).split()[self.data_group]
        found = []
        with self.strategy.computing(function) as run:
            for places in own:
                batch = self.task.collate(list(examples.take(places)) if places else self.fillers)
                values = run(self.task.load(batch))
                found += [(places, values.float().cpu())] if places else []
                self.heartbeat()
        of_each_group = self.group.gather(found)[:: self.strategy.plan.context_size]
        all_places, parts = zip(*chain.from_iterable(of_each_group), strict=True)
        return torch.cat(parts)[torch.tensor(list(chain.from_iterable(all_places))).argsort()]

    def losses(self, examples: Selection) -> list[float]:
        """Each example's own mean."""

        def of_one(model: Any, batch: Any) -> Tensor:
            sums = self.task.loss(model, batch)
            return (sums["loss"] if isinstance(sums, dict) else sums)[None] / max(self.task.count(batch), 1)

        function = self.task.example_losses()
        return self.outputs(examples, function or of_one, alone=function is None).tolist()

    def measure(self, examples: list[Any], sizes: Sequence[int]) -> dict[str, float]:
        """The `Measure` that a task is given."""
        return self.means([(None, Selection.of(examples, sizes))])
