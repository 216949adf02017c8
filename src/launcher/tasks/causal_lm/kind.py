"""What the launcher calls before, around and after the built-in task."""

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


class CausalLMKind(PretrainedKind):
    """Each method hands on to the file of this folder that does that job."""

    def resolve(self, spec: Spec, fetch: bool, has_begun: bool = False) -> Spec:
        from launcher.tasks.causal_lm import starting_point

        spec = super().resolve(spec, fetch, has_begun)
        return spec if has_begun else starting_point.resolved(spec)

    def look_at_data(self, spec: Spec) -> tuple[Spec, PreparedData | None]:
        from launcher.data.count import media_at_hand
        from launcher.models.config import find_config
        from launcher.models.towers import media_of

        config, is_own = find_config(spec.model.name or "", spec.model.revision, spec.model.trust_remote_code)
        takes = media_of(config)
        media = media_at_hand(spec, takes) if takes else ()
        if media is None and spec.model.train_towers:
            return spec.replace({"model.media": spec.model.media or takes[:1]}), None
        if not media:
            return spec, None
        if not is_own:  # a shipped shape has no processor
            return spec.replace({"model.media": spec.model.media or media}), None
        spec = self.resolve(spec, fetch=True)
        prepared = self.prepare(spec)
        return self.with_data(spec, prepared), prepared

    def with_data(self, spec: Spec, prepared: PreparedData | None, begun: Plan | None = None) -> Spec:
        from launcher.tasks.causal_lm import starting_point

        spec = super().with_data(spec, prepared, begun)
        return starting_point.with_media(spec, prepared.facts.media, has_begun=bool(begun)) if prepared else spec

    def _fetch(self, spec: Spec, prepared: PreparedData) -> None:
        from launcher.tasks import inputs

        if spec.chosen_objective.sampling and spec.hardware.vllm and spec.get("rl.engine") != "builtin":
            from launcher.rl.engines.vllm import find_python

            find_python(spec)
        if spec.chosen_objective.is_judged_by_reward:
            from launcher.tasks.causal_lm.online import try_rewards

            try_rewards(spec, prepared.corpus)
        inputs.fetch_weights(spec)

    def fetch(self, spec: Spec, prepared: PreparedData | None, has_begun: bool = False) -> list[str]:
        from launcher.tasks.causal_lm import reward_model, starting_point
        from launcher.tasks.causal_lm.export import check_result

        assert prepared
        reward_model.check_all(spec)
        self._fetch(spec, prepared)
        if has_begun:
            return []
        warnings = starting_point.check(spec, prepared.corpus)
        check_result(spec, prepared.corpus.classes)
        return warnings

    def fetch_ahead(self, spec: Spec, prepared: PreparedData | None) -> None:
        from launcher.tasks.causal_lm.starting_point import check_reference

        assert prepared
        self._fetch(spec, prepared)
        if spec.frozen_model:
            check_reference(spec)

    def facts(self, spec: Spec, prepared: PreparedData | None) -> Facts:
        from launcher.tasks.causal_lm.workload import language_facts

        return language_facts(spec, prepared.facts if prepared else None)

    def stand_ins(self, plan: Plan, folder: Path) -> tuple[dict[str, Any], list[str]]:
        from launcher.tasks.causal_lm.rehearsal import stand_ins

        return stand_ins(plan, folder)

    def task(self, folder: RunFolder, plan: Plan, as_saved: bool = True) -> Task:
        from launcher.tasks.causal_lm.task import CausalLM

        corpus = self.corpus(folder, plan)
        if plan.sampling:
            from launcher.tasks.causal_lm.online import OnlineLM

            return OnlineLM(plan, corpus)
        return CausalLM(plan, corpus)

    def outputs(self, task: Any, strategy: Strategy) -> Outputs:
        from launcher.tasks.causal_lm.excerpts import record_outputs

        return record_outputs(task, strategy)

    def check_start(self, task: Any, strategy: Strategy, note: Callable[[str], None]) -> None:
        from launcher.tasks.causal_lm.export import start_verdict
        from launcher.tasks.causal_lm.starting_point import has_trained_head

        outputs = self.outputs(task, strategy)  # always, so that what a save will need has been tried
        plan, group = strategy.plan, strategy.group
        has_head = not task.head.predicts_tokens and has_trained_head(plan.spec)
        start = plan.spec.model.adapter or (has_head and plan.spec.model.name)
        if not start:
            return
        new_head = None if has_head else task.first_head
        verdict = group.gather(start_verdict(strategy.folder, plan, outputs, new_head) if group.is_first else None)[0]
        if verdict and verdict.fault:
            raise Refusal(
                f"the run would not begin at what {start} gives. Loaded in stock libraries, {verdict.fault}.",
                "Nothing was trained. Merge it with peft, or save it anew, and give that folder as model.name.",
            )
        if verdict is None:
            note(f"Stock libraries cannot load this base on a CPU, so the run's start is not compared with {start}.")
        else:
            note(f"The run begins at what stock libraries give for {start} (mean gap {verdict.gap:.1g}).")

    def answers(self, task: Any, strategy: Strategy, heartbeat: Callable[[], None]) -> list[dict[str, str]]:
        from launcher.tasks.causal_lm.answers import answers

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
        from launcher.tasks.causal_lm.generate import generate

        return generate(folder, plan, checkpoint, prompts, tokens, temperature, media)

    def export(
        self, folder: RunFolder, plan: Plan, checkpoint: Path, target: Path, dtype: str | None, proof: bool
    ) -> Loading:
        from launcher.tasks.causal_lm.export import export

        return export(folder, plan, checkpoint, target, dtype or plan.precision, proof)

    def write_result(self, folder: RunFolder, plan: Plan, checkpoint: Path, target: Path) -> Loading:
        from launcher.tasks.causal_lm.export import write_result

        return write_result(folder, plan, checkpoint, target)
