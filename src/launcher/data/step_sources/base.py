"""What the loop and the planner ask of whatever gives each step its examples."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from launcher.data.order import Indices, Mixture
from launcher.spec.schema import Spec

if TYPE_CHECKING:
    from torch import Tensor

    from launcher.train.strategies.base import Strategy


@dataclass(frozen=True)
class Selection:
    """Examples with their sizes. Only the sizes are needed to deal them to ranks, so each rank reads just its own."""

    pool: Sequence[Any]
    indices: Indices
    """Which of the pool these are."""
    sizes: Indices
    """The tokens of each."""
    costs: Indices
    """The room that each takes in a micro-batch."""

    @classmethod
    def of(cls, examples: Sequence[Any], sizes: ArrayLike, costs: ArrayLike | None = None) -> Selection:
        """All of these examples."""
        sizes = np.asarray(sizes, dtype=np.int64)
        return cls(examples, np.arange(len(sizes)), sizes, sizes if costs is None else np.asarray(costs, np.int64))

    def take(self, places: Sequence[int] | Indices | slice) -> Selection:
        return Selection(self.pool, self.indices[places], self.sizes[places], self.costs[places])

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Any]:
        return (self.pool[index] for index in self.indices.tolist())


@dataclass(frozen=True)
class Worker:
    """This rank, for a source that runs the model."""

    strategy: Strategy
    """It has the placed model, the other ranks and the run folder."""
    heartbeat: Callable[[], None]
    """Call it during long work, which would otherwise count as a hang."""
    waiting: Callable[[], AbstractContextManager[None]]
    """Around a wait for ranks whose own work may take much longer."""
    note: Callable[[str], None]
    """Shows rank 0's text to the user."""
    outputs: Callable[[Selection, Callable[[Any, Any], Tensor]], Tensor]
    """Runs a function of the model and a micro-batch on these examples, over all ranks. It gives a row for each."""


class StepSource(ABC):
    """Gives each step's examples, from the task's own or made anew.

    Every rank has one, and all must give the same: a source knows nothing of ranks, and the loop deals its examples
    out. Steps are asked for in order, each once. What it remembers between them goes in `state_dict`, which each
    checkpoint keeps. That state is the run's, so the run resumes on any layout.
    """

    updates = 1
    """Optimizer updates on each step's examples."""
    checks_passes = False
    """Whether `check` is called, for which the ranks must wait for each other once more in a step."""

    def __init__(self, examples: Selection, spec: Spec, mixture: Mixture) -> None:
        """`examples` are the task's training examples. The planner makes a source too, so this must be cheap."""
        self.examples, self.spec, self.mixture = examples, spec, mixture

    @property
    @abstractmethod
    def total_steps(self) -> int: ...

    @property
    def steps_per_epoch(self) -> int:
        """For intervals such as `eval.every=1epoch`."""
        return self.total_steps

    @abstractmethod
    def step(self, number: int) -> Selection:
        """The examples of a step, counted from 1."""

    def upcoming(self, number: int) -> Selection | None:
        """What `step` will give next, if that is known without changing anything. Its files are then read early."""
        return None

    def largest(self) -> Selection:
        """Examples that can fill a micro-batch as full as any step will. The plan and the trial step go by these."""
        return self.examples

    @property
    def most_examples(self) -> int:
        """In one step."""
        return self.spec.train.global_batch_size or len(self.largest())

    def start(self, worker: Worker) -> None:  # noqa: B027
        """Once the model is placed, and before any step or evaluation."""

    def check(self, means: Mapping[str, float], step: int) -> None:  # noqa: B027
        """Gets the means of a step's first passes. To keep their gradient from the weights, raise `StepFailed`."""

    def metrics(self) -> dict[str, float]:
        """For the last step's line of `metrics.jsonl`."""
        return {}

    def evaluate(self, held_out: Selection, means: Callable[[Selection], dict[str, float]]) -> dict[str, float]:
        """An evaluation's metrics, with a `loss`. `means` runs the task's loss on any examples."""
        return means(held_out)

    def trained(self, steps: int) -> Iterator[Selection]:
        """For `launch eval --rows`: the examples that so many steps draw on."""
        yield self.examples

    def losses(self, examples: Selection, each: Callable[[Selection], list[float]]) -> list[float]:
        """For `launch eval --rows`: each example's loss. `each` gives the task's for any examples."""
        return each(examples)

    def close(self) -> None:  # noqa: B027
        """When the run ends, however it does."""

    def state_dict(self) -> dict[str, Any]:
        """After a step, in values that JSON can hold."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Before the first step of a resumed run."""
