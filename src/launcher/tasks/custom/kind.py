"""A user's own `Task`, named by `task.target`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.errors import Refusal
from launcher.plan.schema import Plan
from launcher.run.folder import RunFolder
from launcher.spec.schema import Spec
from launcher.spec.task_keys import is_own_task
from launcher.tasks.base import Kind
from launcher.tasks.custom import saved_source
from launcher.tasks.protocol import Task

if TYPE_CHECKING:
    from torch import nn

    from launcher.data.facts import PreparedData
    from launcher.plan.workload import Facts
    from launcher.results.card import Loading


class CustomKind(Kind):
    """The task brings its own model and data. The run keeps a copy of its code, and its result is a state dict."""

    save_code = staticmethod(saved_source.save_task_source)
    changed_code = staticmethod(saved_source.changed_task_files)
    with_saved_code = staticmethod(saved_source.with_saved_task)

    def serves(self, spec: Spec) -> bool:
        return is_own_task(spec)

    def require_language_model(self, spec: Spec, lacking: str) -> None:
        raise Refusal(f"{spec.task.target} {lacking}")

    def fetch(self, spec: Spec, prepared: PreparedData | None, has_begun: bool = False) -> list[str]:
        from launcher.tasks.custom.export import check_result

        if not has_begun:
            check_result(spec)
        return []

    def facts(self, spec: Spec, prepared: PreparedData | None) -> Facts:
        from launcher.tasks.custom.workload import own_facts

        return own_facts(spec)

    def stand_ins(self, plan: Plan, folder: Path) -> tuple[dict[str, Any], list[str]]:
        return {}, ["A task's own model cannot be shrunk, so it runs at full size."]

    def task(self, folder: RunFolder, plan: Plan, as_saved: bool = True) -> Task:
        from launcher.tasks.custom.loading import load_task

        return load_task(self.with_saved_code(folder, plan.spec) if as_saved else plan.spec)

    def build_model(self, task: Task, spec: Spec) -> nn.Module:
        from launcher.tasks.custom.loading import build_own_model

        return build_own_model(task, spec)

    def export(
        self, folder: RunFolder, plan: Plan, checkpoint: Path, target: Path, dtype: str | None, proof: bool
    ) -> Loading:
        if dtype:
            raise Refusal("--dtype is for language models; a task's own model is written as it was built.")
        from launcher.tasks.custom.export import export

        return export(self.with_saved_code(folder, plan.spec), plan.precision, checkpoint, target, proof)
