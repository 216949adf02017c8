"""What the data, the planner and the language model's task ask of an objective."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from launcher.settings import Section

if TYPE_CHECKING:
    from torch import Tensor

    from launcher.data.batch import Batch
    from launcher.data.examples import Example, Tokens
    from launcher.spec.schema import Spec
    from launcher.tasks.causal_lm.model import LanguageModel

    Collate = Callable[[Sequence[Tokens]], Batch]
    Measure = Callable[[list[Example]], dict[str, float]]
    """Runs examples over all ranks with no gradient, and gives the means of what `loss` returns."""


@dataclass(frozen=True)
class Sampling:
    """What an objective has the model generate in each step. The plan makes room and time for it."""

    source: str
    """A file in `rl/sources/`, which turns a step's prompts into its examples."""
    max_tokens: int
    """After each prompt."""
    group_size: int = 1
    share: float = 1.0
    """Of a step's rows, those that are sampled."""
    updates: int = 1
    """On each step's examples."""


class Objective(ABC):
    """A loss, and what it needs: which rows, which head, and whether a frozen reference.

    Subclass it in `objectives/NAME.py`, and write `loss`. It is written as if for one device, and then runs under every
    strategy. `pairs`, `labels` and `scores` choose among the built-in row formats and heads. For another, set
    `row_format`, `head` or `step_source` to the name of its file.
    """

    sections: ClassVar[dict[str, type[Section]]] = {}
    """Its own keys, by the name that they go under in a recipe."""
    pairs: ClassVar[bool] = False
    """Whether an example is a chosen and a rejected sequence. In a batch, they then alternate."""
    labels: ClassVar[Literal["verdict", "class"] | None] = None
    """What each row's label is: true or false for a response, or a text's class. A batch has their numbers."""
    scores: ClassVar[bool] = False
    """Whether it trains a head that scores whole sequences, in place of the one that predicts tokens."""
    step_source: ClassVar[str] = "indexed"
    """A file in `data/step_sources/`."""
    path_keys: ClassVar[tuple[str, ...]] = ()
    """Those of its keys that may name a folder or `file.py:NAME`. A run keeps them as absolute paths."""
    suits_encoder_decoders: ClassVar[bool] = False
    """Whether its loss needs only `next_token_loss` or `token_losses`, on batches as they are by default."""
    has_teacher: ClassVar[bool] = False
    """Whether the key `teacher` names its frozen model, in place of `reference`."""
    is_judged_by_reward: ClassVar[bool] = False
    """Whether users are shown a reward where others see a loss. `eval_loss` is then minus `eval_reward`."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    @property
    def row_format(self) -> str:
        """A file in `data/formats/`. Setting it takes the place of `pairs` and `labels`."""
        if self.pairs:
            return "pair"
        return {"verdict": "verdict", "class": "labelled", None: "dialogue"}[self.labels]

    @property
    def head(self) -> str:
        """A file in `models/heads/`."""
        return "score" if self.scores else "tokens"

    @property
    def needs_reference(self) -> bool:
        """Whether `loss` runs the frozen reference, which the plan then counts."""
        return False

    @property
    def compares_distributions(self) -> bool:
        """Whether it compares the model with the reference over the whole vocabulary, and not only at the targets."""
        return False

    @property
    def reference_method(self) -> str | None:
        """The method whose quantising the frozen model gets, where that is not the run's own."""
        return None

    @property
    def sampling(self) -> Sampling | None:
        return None

    @property
    def can_stream(self) -> bool:
        """Whether its steps may come from a stream, which takes the place of the default step source."""
        return self.step_source == "indexed" and not self.sampling

    def default_learning_rate(self, method: str) -> float:
        return 2e-5 if method == "full" else 2e-4

    @property
    def named_classes(self) -> tuple[str, ...]:
        """The classes that the recipe lists, in order."""
        return ()

    @property
    def problem(self) -> str:
        """What a row's label is, as `classify.problem` says it."""
        return "single_label"

    def naming_classes(self, names: Sequence[str]) -> dict[str, tuple[str, ...]]:
        """The keys that would make these its `named_classes`."""
        return {}

    def before_passes(self, examples: Iterable[Example], measure: Measure) -> None:  # noqa: B027
        """Gets all the examples of a step or an evaluation, for what must not depend on how they are split."""

    def collate(self, examples: list[Example], collate: Collate) -> Batch:
        return collate([sequence for example in examples for sequence in example.sequences])

    def check(self) -> None:  # noqa: B027
        """Raises a `Refusal` for settings that it cannot serve."""

    def describe(self) -> str | None:
        """For the plan."""
        return None

    def count(self, batch: Batch) -> int:
        """What the loss is averaged over: pairs, labelled rows, or target tokens."""
        return batch["count"]

    def metrics(self, means: dict[str, float]) -> dict[str, float]:
        """What to log, from the means of what `loss` returns."""
        return means

    def example_losses(self) -> Callable[[LanguageModel, Batch], Tensor] | None:
        """From a micro-batch to each example's mean loss. Without it, `launch eval --rows` runs each one alone."""
        return None

    @abstractmethod
    def loss(self, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        """Sums over the batch: `loss`, and any other metrics. The loop divides each by the whole step's `count`."""
