"""What the loop needs to know about a model and its loss."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from launcher.data.rows import Origin
    from launcher.data.step_sources.base import Selection, StepSource
    from launcher.spec.schema import Spec

Split = Literal["train", "eval"]
Measure = Callable[[list[Any], Sequence[int]], dict[str, float]]
"""Runs examples of the given sizes over all ranks with no gradient, and gives the means of what `loss` returns."""
_SAMPLED, _SAMPLED_VALUES = 16, 4096


class Task(ABC):
    """A model, its examples and its loss, written as if for one device.

    The launcher places, shards and saves the model, and decides which examples go to which rank.
    """

    pads: bool = True
    """Whether a micro-batch costs as much as if each of its examples were as large as the largest."""
    may_skip_parameters: bool = True
    """Whether a pass may leave a trainable parameter without a gradient. If not, DDP is a little faster."""
    reads_files: bool = False
    """Whether the loop calls `read_ahead`, and `collate` may raise `StepFailed` on one rank alone."""

    @abstractmethod
    def build_model(self) -> nn.Module:
        """The model on the CPU, with `requires_grad` off for what is frozen. Every rank calls this under one seed."""

    @abstractmethod
    def examples(self, split: Split) -> Sequence[Any]:
        """The same examples in the same order on every rank. The evaluation split may be empty."""

    @abstractmethod
    def collate(self, examples: list[Any]) -> Any:
        """One micro-batch: CPU tensors, or dicts, lists and tuples that hold them."""

    @abstractmethod
    def count(self, batch: Any) -> int:
        """How many targets `loss` sums over in this batch."""

    @abstractmethod
    def loss(self, model: Any, batch: Any) -> Tensor | dict[str, Tensor]:
        """The loss summed, not averaged, over the batch's targets. In a dict, further sums go beside `loss`."""

    def load(self, batch: Any) -> Any:
        """Just before a micro-batch's pass. A step's are all collated first, so what is large can be left to this."""
        return batch

    def read_ahead(self, examples: list[Any]) -> None:
        """Gets each of this rank's micro-batches of the next step, while this step runs."""
        return None

    def sizes(self, split: Split) -> Sequence[int]:
        """Each example's tokens, which are counted, and fill steps and micro-batches. By default 1 each."""
        return [1] * len(self.examples(split))

    def costs(self, split: Split) -> Sequence[int]:
        """The room that each example takes in a micro-batch, where padding inside it makes that more than its size."""
        return self.sizes(split)

    def filler(self) -> Any:
        """The example that a rank runs, with no weight, when it has none of its own. By default the smallest."""
        sizes = self.sizes("train")
        return self.examples("train")[min(range(len(sizes)), key=sizes.__getitem__)]

    def tokenwise(self, model: Any) -> Sequence[nn.Module]:
        """Modules that treat each row of their first argument alone, as MLPs do. `memory.tiled_mlp` tiles these."""
        return ()

    def on_device(self, model: Any, device: torch.device) -> str | None:
        """Called once the model is placed. Any text that it returns is shown to the user."""
        return None

    def before_passes(self, split: Split, indices: Sequence[int], measure: Measure) -> None:
        """Called on every rank with all the examples of a step or an evaluation, for what needs more than a batch."""
        return None

    def preview(self, split: Split, examples: Selection, measure: Measure) -> None:
        """What the loop calls. Override it in place of `before_passes` for examples that a step source made anew."""
        self.before_passes(split, examples.indices.tolist(), measure)

    def metrics(self, means: dict[str, Any]) -> dict[str, float]:
        """What to log, from `loss`'s sums over a step or an evaluation, each divided by its count.

        A sum that is a tensor of several values arrives as a NumPy array, and has to become numbers here.
        """
        return means

    def on_step(self, metrics: Mapping[str, Any]) -> str | None:
        """Called on every rank after each step, with its line of `metrics.jsonl`.

        To end the run, return the reason. It then evaluates, saves and writes its result, as after its last step.
        """
        return None

    def on_evaluation(self, metrics: Mapping[str, Any]) -> str | None:
        """The same after each evaluation that follows a step. The line then has `eval_loss` too."""
        return None

    def evaluation_sources(self) -> dict[str, int]:
        """For a loss of each source: the name and the length of each run of consecutive evaluation examples."""
        return {}

    def example_losses(self) -> Callable[[Any, Any], Tensor] | None:
        """From the model and a micro-batch to each example's mean loss. Without it, `--rows` runs each one alone."""
        return None

    def origin(self, example: Any) -> Origin | None:
        """Its file and row, for `--rows` and for the report. By default an example goes by its number."""
        return None

    def as_text(self, example: Any) -> str:
        """What the report shows of an example whose loss is among the highest."""
        return ""

    def mixture(self) -> Sequence[tuple[int, float]]:
        """To mix sources: for each run of consecutive training examples, its length and its weight."""
        return ()

    def step_source(self, examples: Selection, spec: Spec) -> StepSource:
        """What gives each step its share of these training examples. By default, shuffled epochs."""
        from launcher.data.step_sources.indexed import Indexed

        return Indexed(examples, spec, self.mixture())

    def fingerprint(self) -> str:
        """Changes when the training data does, which stops a resume. By default from all sizes and a sample."""
        return self._digest("train")

    def evaluation_fingerprint(self) -> str:
        """The same for the evaluation data. After a change, a resumed run measures its best loss anew."""
        return self._digest("eval")

    def _digest(self, split: Split) -> str:
        from torch import Tensor

        from launcher.compat.torch import tree_leaves

        examples = self.examples(split)
        digest = hashlib.sha256(array("q", self.sizes(split)).tobytes())
        for index in range(0, len(examples), max(1, len(examples) // _SAMPLED)):
            for leaf in tree_leaves(self.collate([examples[index]])):
                if isinstance(leaf, Tensor):
                    digest.update(leaf.flatten()[:_SAMPLED_VALUES].double().numpy().tobytes())
        return digest.hexdigest()
