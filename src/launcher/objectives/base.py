"""What the data, the planner and the language model's task ask of an objective."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar, Literal

from launcher.settings import Section

if TYPE_CHECKING:
    from torch import Tensor

    from launcher.data.tokens import Example, Tokens
    from launcher.spec.schema import Spec
    from launcher.tasks.language_model import Batch, LanguageModel

    Collate = Callable[[Sequence[Tokens]], Batch]
    Measure = Callable[[list[Example]], dict[str, float]]
    """Runs examples over all ranks with no gradient, and gives the means of what `loss` returns."""


class Objective(ABC):
    sections: ClassVar[dict[str, type[Section]]] = {}
    """Its own keys, by the name that they go under in a recipe."""
    pairs: ClassVar[bool] = False
    """Whether an example is a chosen and a rejected sequence. In a batch, they then alternate."""
    labels: ClassVar[Literal["verdict", "class"] | None] = None
    """What each row's label is: true or false for a response, or a text's class. A batch has their numbers."""
    scores: ClassVar[bool] = False
    """Whether it trains a head that scores whole sequences, in place of the one that predicts tokens."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    @property
    def needs_reference(self) -> bool:
        return False

    @property
    def compares_distributions(self) -> bool:
        """Whether it compares the model with the reference over the whole vocabulary, and not only at the targets."""
        return False

    @property
    def named_classes(self) -> tuple[str, ...]:
        return ()

    def naming_classes(self, names: Sequence[str]) -> dict[str, tuple[str, ...]]:
        """The keys that would make these its `named_classes`."""
        return {}

    def before_passes(self, examples: Iterable[Example], measure: Measure) -> None:  # noqa: B027
        """Gets all the examples of a step or an evaluation, for what must not depend on how they are split."""

    def collate(self, examples: list[Example], collate: Collate) -> Batch:
        return collate([sequence for example in examples for sequence in example])

    def check(self) -> None:  # noqa: B027
        """Raises a `Refusal` for settings that it cannot serve."""

    def describe(self) -> str | None:
        """For the plan."""
        return None

    def count(self, batch: Batch) -> int:
        """What the loss is averaged over: pairs, labelled rows, or target tokens."""
        if self.pairs:
            return len(batch["lengths"]) // 2
        return len(batch["lengths"]) if self.labels else sum(batch["target_counts"])

    @abstractmethod
    def loss(self, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        """Sums over the batch: `loss`, and any other metrics. Each is logged as its mean over the step."""
