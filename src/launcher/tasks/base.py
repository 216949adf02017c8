"""What happens around a `Task`: before its run is planned, and after it has trained.

The kinds import torch and transformers only where they need them, so that a refusal does not wait for that.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.plan.schema import Plan
from launcher.run.checkpoints import Manifest
from launcher.run.folder import RunFolder
from launcher.spec.schema import Spec
from launcher.tasks.protocol import Task

if TYPE_CHECKING:
    from torch import nn

    from launcher.data.facts import PreparedData
    from launcher.data.media.items import Attachment
    from launcher.data.prepare import Progress
    from launcher.plan.workload import Facts
    from launcher.results.card import Loading
    from launcher.results.outputs import Outputs
    from launcher.train.strategies.base import Strategy


class Kind(ABC):
    """A family of tasks, in `tasks/NAME/kind.py`. It holds no state.

    A launch calls `resolve`, `prepare`, `facts` and `fetch` to plan; each worker calls `task` and `build_model`; and
    rank 0 ends with `write_result`.
    """

    def serves(self, spec: Spec) -> bool:
        """Whether the recipe is of this kind."""
        return False

    def require_language_model(self, spec: Spec, lacking: str) -> None:  # noqa: B027
        """Refuses otherwise, with the task's name followed by `lacking`."""

    def resolve(self, spec: Spec, fetch: bool, has_begun: bool = False) -> Spec:
        """The spec with the model's commit pinned, and with the keys that a starting adapter or classifier decides.

        A run that has begun keeps what they decided then. Without `fetch`, nothing is downloaded.
        """
        return spec

    def prepare(
        self, spec: Spec, progress: Progress | None = None, begun: Plan | None = None, allow_changes: bool = False
    ) -> PreparedData | None:
        """The tokenised data, where that is ours to make. `begun` is the plan of the run that goes on."""
        return None

    def streams(self, spec: Spec) -> bool:
        """Whether `prepare` reads only the first rows, and leaves the rest to the run."""
        return False

    def look_at_data(self, spec: Spec) -> tuple[Spec, PreparedData | None]:
        """For a plan that is only shown or written. It prepares the data only where it could not do without."""
        return spec, None

    def with_data(self, spec: Spec, prepared: PreparedData | None, begun: Plan | None = None) -> Spec:
        """The spec with the keys that the data decides."""
        return spec

    def fetch(self, spec: Spec, prepared: PreparedData | None, has_begun: bool = False) -> list[str]:
        """Get the weights, which come last since a refusal would waste them. Returns warnings about them.

        For a new run, it refuses what can be known to fail later, or to give a wrong result.
        """
        return []

    def fetch_ahead(self, spec: Spec, prepared: PreparedData | None) -> None:
        """The same where the spec has stand-ins for results that are still to come, whose weights say nothing."""
        self.fetch(spec, prepared, has_begun=True)

    @abstractmethod
    def facts(self, spec: Spec, prepared: PreparedData | None) -> Facts:
        """What the planner needs to know of the model and the data."""

    @abstractmethod
    def stand_ins(self, plan: Plan, folder: Path) -> tuple[dict[str, Any], list[str]]:
        """The keys to change for a rehearsal, and notes on them."""

    def save_code(self, folder: RunFolder, spec: Spec) -> None:  # noqa: B027
        """Copy the user's own code into the run folder, when a plan is written."""

    def changed_code(self, folder: RunFolder, spec: Spec) -> list[Path]:
        """The files that are no longer as `save_code` found them."""
        return []

    def with_saved_code(self, folder: RunFolder, spec: Spec) -> Spec:
        return spec

    def save_inputs(self, folder: RunFolder, spec: Spec) -> None:  # noqa: B027
        """Copy the small files that results are made from, when training begins."""

    @abstractmethod
    def task(self, folder: RunFolder, plan: Plan, as_saved: bool = True) -> Task:
        """With `as_saved`, from the run's copy of its code if the original has changed."""

    def build_model(self, task: Task, spec: Spec) -> nn.Module:
        return task.build_model()

    def check_base(self, spec: Spec, manifest: Manifest, is_named_anew: bool) -> None:  # noqa: B027
        """Before a checkpoint is put back into the model that it was trained from."""

    def outputs(self, task: Task, strategy: Strategy) -> Outputs | None:
        """What the live model gives, for a checkpoint to keep. Every rank calls it."""
        return None

    def check_start(self, task: Task, strategy: Strategy, note: Callable[[str], None]) -> None:  # noqa: B027
        """Every rank calls it before step 1, with the model placed."""

    def answers(self, task: Task, strategy: Strategy, heartbeat: Callable[[], None]) -> list[dict[str, str]]:
        """For `eval.score`, from the placed model. Only a kind that passes `require_language_model` is asked."""
        raise NotImplementedError

    def generate(
        self,
        folder: RunFolder,
        plan: Plan,
        checkpoint: Path | None,
        prompts: list[str],
        tokens: int,
        temperature: float,
        media: Sequence[Attachment] = (),
    ) -> list[str]:
        """For `launch sample`, in this process. The `media` go before each prompt."""
        raise NotImplementedError

    @abstractmethod
    def export(
        self, folder: RunFolder, plan: Plan, checkpoint: Path, target: Path, dtype: str | None, proof: bool
    ) -> Loading:
        """Write a whole model, with any adapters merged. With `proof`, raise unless it is what was trained."""

    def write_result(self, folder: RunFolder, plan: Plan, checkpoint: Path, target: Path) -> Loading:
        return self.export(folder, plan, checkpoint, target, None, True)
