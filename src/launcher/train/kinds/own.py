"""A user's own `Task`, named by `task.target`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.errors import Refusal
from launcher.plan.schema import Plan
from launcher.run.folder import RunFolder
from launcher.spec.schema import Spec
from launcher.tasks.protocol import Task
from launcher.train.kinds import task_source
from launcher.train.kinds.base import Kind

if TYPE_CHECKING:
    from torch import nn

    from launcher.plan.workload import Facts
    from launcher.results.card import Loading
    from launcher.train.kinds.base import Prepared


class Own(Kind):
    save_code = staticmethod(task_source.save_task_source)
    changed_code = staticmethod(task_source.changed_task_files)
    with_saved_code = staticmethod(task_source.with_saved_task)

    def require_language_model(self, spec: Spec, lacking: str) -> None:
        raise Refusal(f"{spec.task.target} {lacking}")

    def fetch(self, spec: Spec, prepared: Prepared | None, has_begun: bool = False) -> list[str]:
        from launcher.results.own import check_result

        if not has_begun:
            check_result(spec)
        return []

    def facts(self, spec: Spec, prepared: Prepared | None) -> Facts:
        from launcher.plan.own_workload import own_facts

        return own_facts(spec)

    def stand_ins(self, plan: Plan, folder: Path) -> tuple[dict[str, Any], list[str]]:
        return {}, ["A task's own model cannot be shrunk, so it runs at full size."]

    def task(self, folder: RunFolder, plan: Plan, as_saved: bool = True) -> Task:
        from launcher.tasks.own import load_task

        return load_task(self.with_saved_code(folder, plan.spec) if as_saved else plan.spec)

    def build_model(self, task: Task, spec: Spec) -> nn.Module:
        from launcher.tasks.own import build_own_model

        return build_own_model(task, spec)

    def export(
        self, folder: RunFolder, plan: Plan, checkpoint: Path, target: Path, dtype: str | None, proof: bool
    ) -> Loading:
        if dtype:
            raise Refusal("--dtype is for language models; a task's own model is written as it was built.")
        from launcher.results.own import export

        return export(self.with_saved_code(folder, plan.spec), plan.precision, checkpoint, target, proof)
