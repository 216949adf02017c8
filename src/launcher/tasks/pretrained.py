"""What the built-in kinds have in common: a model from a hub or a folder, and a recipe's data."""

from __future__ import annotations

from typing import TYPE_CHECKING

from launcher.errors import Refusal
from launcher.plan.schema import Plan
from launcher.run import base_weights
from launcher.run.checkpoints import Manifest, list_checkpoints
from launcher.run.folder import RunFolder
from launcher.spec.schema import Spec
from launcher.tasks.base import Kind

if TYPE_CHECKING:
    from launcher.data.corpus import Corpus
    from launcher.data.facts import PreparedData
    from launcher.data.prepare import Progress


class PretrainedKind(Kind):
    """A subclass adds the model, its workload and its export."""

    def resolve(self, spec: Spec, fetch: bool, has_begun: bool = False) -> Spec:
        from launcher.models import hub
        from launcher.tasks import inputs

        spec = inputs.pin_revision(spec, fetch)
        if fetch and not has_begun:
            hub.complete_snapshot(spec.model.name or "", spec.model.revision)
        return spec

    def streams(self, spec: Spec) -> bool:
        from launcher.data.stream.listing import is_streamed

        return is_streamed(spec)

    def prepare(
        self, spec: Spec, progress: Progress | None = None, begun: Plan | None = None, allow_changes: bool = False
    ) -> PreparedData:
        from launcher.tasks import inputs

        if begun:
            return inputs.data_to_go_on_with(spec, begun, progress, allow_changes)
        return inputs.prepare_data(spec, progress)

    def with_data(self, spec: Spec, prepared: PreparedData | None, begun: Plan | None = None) -> Spec:
        from launcher.tasks import inputs

        if prepared and prepared.facts.problem != "single_label":
            spec = spec.replace({"classify.problem": prepared.facts.problem})
        return inputs.with_commits(spec, prepared.facts) if prepared else spec

    def corpus(self, folder: RunFolder, plan: Plan) -> Corpus:
        """For a worker. A plan that was written with nothing fetched or checked is checked here."""
        from launcher.tasks.inputs import find_data

        prepared, spec = find_data(plan), plan.spec
        if prepared.facts.media != spec.model.media:
            raise Refusal(
                "the data has images or audio, and the plan was made without reading it.",
                f"Plan again with model.media={','.join(prepared.facts.media)}.",
            )
        if (problem := prepared.facts.problem) not in ("single_label", spec.chosen_objective.problem):
            raise Refusal(
                f"the labels are for {problem}, and the plan was made without reading them.",
                f"Plan again with classify.problem={problem}.",
            )
        if plan.data is None:
            self.fetch(spec, prepared, has_begun=bool(list_checkpoints(folder)))
        return prepared.corpus

    def save_inputs(self, folder: RunFolder, spec: Spec) -> None:
        from launcher.results.inputs import save_inputs

        save_inputs(spec, folder.inputs)

    def check_base(self, spec: Spec, manifest: Manifest, is_named_anew: bool) -> None:
        base_weights.check_base(spec, manifest, is_named_anew)
