"""What the launcher calls before, around and after an encoder's task."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.errors import Refusal
from launcher.plan.schema import Plan
from launcher.run.folder import RunFolder
from launcher.spec.schema import Spec
from launcher.tasks.pretrained import PretrainedKind
from launcher.tasks.protocol import Task

if TYPE_CHECKING:
    from launcher.data.facts import PreparedData
    from launcher.data.media.items import Attachment
    from launcher.plan.workload import Facts
    from launcher.results.card import Loading
    from launcher.results.outputs import Outputs
    from launcher.train.strategies.base import Strategy

_REHEARSED_ROWS = 200


class EncoderKind(PretrainedKind):
    """Each method hands on to the file of this folder that does that job."""

    def serves(self, spec: Spec) -> bool:
        return spec.has_plain_inputs

    def resolve(self, spec: Spec, fetch: bool, has_begun: bool = False) -> Spec:
        from launcher.tasks.encoder import starting_point

        if fetch:
            starting_point.check_proof_can_run(spec)
        return starting_point.resolved(super().resolve(spec, fetch, has_begun), has_begun)

    def fetch(self, spec: Spec, prepared: PreparedData | None, has_begun: bool = False) -> list[str]:
        from launcher.tasks.encoder.model import build

        assert prepared
        build(spec, prepared.corpus.classes, weights=True)  # it only maps the files, and refuses any that lack a weight
        return []

    def facts(self, spec: Spec, prepared: PreparedData | None) -> Facts:
        from launcher.tasks.encoder.workload import encoder_facts

        return encoder_facts(spec, prepared)

    def stand_ins(self, plan: Plan, folder: Path) -> tuple[dict[str, Any], list[str]]:
        few = {"data.limit": _REHEARSED_ROWS, "data.stream": False, "eval.size": 2, "eval.patience": None}
        return few, [f"The model is not shrunk. It runs at full size on the data's first {_REHEARSED_ROWS} rows."]

    def task(self, folder: RunFolder, plan: Plan, as_saved: bool = True) -> Task:
        from launcher.tasks.encoder.task import EncoderTask

        return EncoderTask(plan, self.corpus(folder, plan))

    def outputs(self, task: Any, strategy: Strategy) -> Outputs:
        from launcher.tasks.encoder.export import record_outputs

        return record_outputs(task, strategy)

    def check_start(self, task: Task, strategy: Strategy, note: Callable[[str], None]) -> None:
        self.outputs(task, strategy)  # so that what a save will need has been tried

    def answers(self, task: Any, strategy: Strategy, heartbeat: Callable[[], None]) -> list[dict[str, str]]:
        from launcher.tasks.encoder.generate import answers

        return answers(task, strategy, heartbeat)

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
        from launcher.tasks.encoder.generate import generate

        if media:
            raise Refusal(f"{plan.spec.model.name} is given only text.")
        return generate(folder, plan, checkpoint, prompts, tokens, temperature)

    def export(
        self, folder: RunFolder, plan: Plan, checkpoint: Path, target: Path, dtype: str | None, proof: bool
    ) -> Loading:
        from launcher.tasks.encoder.export import export

        return export(folder, plan, checkpoint, target, dtype, proof)
