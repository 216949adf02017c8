"""What to train and on what."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

from launcher.api import remote, stages, submitting
from launcher.api.display import Display
from launcher.api.evaluating import evaluate_as_it_is, sets_length
from launcher.api.overrides import Name, Overrides, as_overrides
from launcher.api.planning import plan_only, plan_to_train_here, resolved, write_run
from launcher.api.run import Run
from launcher.api.training import plan_and_train, train_anew
from launcher.data.schema import DataFacts
from launcher.errors import Refusal, RunFailed
from launcher.files import local_path
from launcher.plan.schema import Plan
from launcher.run.create import check_unused, new_folder, write_plan
from launcher.spec.compose import compose, compose_stages, label
from launcher.spec.schema import Spec
from launcher.tasks import kind_of
from launcher.tasks.earlier_runs import with_results, with_stand_ins
from launcher.units import counted

_CANNOT_SHOW = (
    "GPU memory and speed, CUDA kernels and NCCL, the network between nodes, or how well the real model learns"
)


class Job:
    """A recipe, hardware and overrides, composed and checked. What cannot work raises `Refusal`.

    Where the recipe has `stages`, `spec` and `plan` are of the first, and the other methods take them all.
    """

    def __init__(
        self,
        recipe: Name | None = None,
        hardware: Name | None = None,
        overrides: Overrides = (),
        *,
        display: Display | None = None,
    ) -> None:
        arguments = as_overrides(overrides, recipe=recipe, hardware=hardware)
        self.stages = compose_stages(arguments)
        self.spec = next(iter(self.stages.values())) if self.stages else compose(arguments)
        self.name, self.display = label(arguments), display or Display()
        self._sets_length = sets_length(arguments)

    def __repr__(self) -> str:
        return f"<Job {self.name}>"

    def plan(self, out: Name | None = None) -> Plan:
        """Needs no GPU or weights, and no data but local rows with images or audio.

        With `out`, it writes the generated files there, ready to run.
        """
        if out is None:
            return remote.job_plan(self.spec, {}) if remote.is_remote(self.spec) else plan_only(self.spec)
        if self.stages:
            raise Refusal("--out writes one run, and a later stage's files depend on the results before it.")
        path = local_path("--out", out)
        check_unused(path, replace_plan=True)
        spec = self.spec.replace({"output_dir": str(path)})
        if remote.is_remote(spec):
            write_plan(new_folder(spec, ""), plan := remote.job_plan(spec, {}), with_job_script=True)
            return plan
        plan = plan_only(with_results(spec, self.display.say, has_begun=False))
        unread = plan.model_copy(update={"data": None})  # the workers read the data as it is by then
        write_run(new_folder(plan.spec, ""), unread, with_job_script=plan.spec.hardware.is_cluster)
        return plan

    def plans(self) -> dict[str, Plan]:
        """Each stage's, by the name of its folder. A later one has the first's model in place of a result."""
        return stages.plans_only(self.stages) if self.stages else {self.name: self.plan()}

    def prepare(self) -> DataFacts:
        """Fetch the model and tokenise the data, so that the run needs no network."""
        first = self._prepare(self.spec, has_stand_ins=False)
        for name, spec in list(self.stages.items())[1:]:
            with stages.naming(name):
                self._prepare(with_stand_ins(spec, self.stages, for_unmerged=True), has_stand_ins=True)
        return first

    def _prepare(self, spec: Spec, has_stand_ins: bool) -> DataFacts:
        kind_of(spec).require_language_model(spec, "fetches its own model and data, so there is nothing to prepare.")
        kind, say = kind_of(spec := resolved(spec, self.display)), self.display.say
        with self.display.tokenising() as progress:
            prepared = kind.prepare(spec, progress)
        assert prepared
        spec, data = kind.with_data(spec, prepared), prepared.facts
        if has_stand_ins:
            kind.fetch_ahead(spec, prepared)
        warnings = [] if has_stand_ins else kind.fetch(spec, prepared)
        say(f"Model: {spec.model.name}" + (f" at {spec.model.revision}" if spec.model.revision else ""))
        for note, cache in zip(data.notes, (*data.train_caches, data.eval_cache), strict=False):
            say(f"Data: {note}, in {cache}")
        for notice in (*data.notices, *warnings):
            self.display.warn(notice)
        if data.streams:
            say("Ready. The run streams its data, so it needs the network for any source that is on a hub.")
        else:
            counts = f"{counted(data.examples, 'example')} and {counted(data.tokens, 'token')}"
            say(f"Ready: {counts}. The run needs no network.")
        return data

    def rehearse(self) -> None:
        """Run the planned strategy for a few steps on the CPU, with a shrunken model."""
        for plan in self.plans().values():
            self._rehearse(plan)
        self.display.say(f"\nThe rehearsal passed, and its files are removed. It cannot show {_CANNOT_SHOW}.")

    def _rehearse(self, plan: Plan) -> None:
        self.display.plan(plan)
        from launcher.plan.rehearsal import stage

        scratch, keeps_logs = Path(tempfile.mkdtemp(prefix="launch-rehearsal-")), False
        try:
            small, notes = stage(plan, scratch, *kind_of(plan.spec).stand_ins(plan, scratch))
            self.display.say("\n  ".join(["\nRehearsal", *notes]))
            train_anew(plan_to_train_here(small, self.display), "rehearsal", self.display)
        except RunFailed:
            keeps_logs = True
            raise
        finally:
            if not keeps_logs:
                shutil.rmtree(scratch)

    def train(self) -> Run:
        """On this machine, in processes of its own, until it ends or is stopped. A failure raises `RunFailed`."""
        if self.stages:
            return Run(stages.train_all(self.stages, self.name, self.display).path.parent, display=self.display)
        return Run(plan_and_train(self.spec, self.name, self.display).path, display=self.display)

    def evaluate(self) -> dict[str, float]:
        """The model as it is, on the examples that a run would hold out."""
        return evaluate_as_it_is(self.spec, self.display, self._sets_length).metrics

    def submit(self, after: Run | Name | None = None) -> Run:
        """Send it to Slurm, to start once the run `after` has finished; or to Kubernetes."""
        if remote.is_remote(self.spec):
            if after:
                raise Refusal(
                    "--after is for Slurm, whose jobs can wait for each other.", "List the two as stages of one recipe."
                )
            self.display.plan(plan := remote.job_plan(self.spec, self.stages))
            return Run(remote.submit(plan, self.stages, self.name, self.display).path, display=self.display)
        before = submitting.predecessor(os.fspath(after) if after else None)
        if self.stages:
            return Run(
                stages.submit_all(self.stages, self.name, before, self.display).path.parent, display=self.display
            )
        self.display.plan(plan := submitting.job_plan(self.spec, self.display, waits=bool(before)))
        return Run(submitting.submit(plan, self.name, before, self.display).path, display=self.display)
