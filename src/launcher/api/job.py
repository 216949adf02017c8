"""What to train and on what."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

from launcher.api import submitting
from launcher.api.display import Display
from launcher.api.evaluating import evaluate_as_it_is, sets_length
from launcher.api.overrides import Name, Overrides, as_overrides
from launcher.api.planning import plan_only, plan_to_train_here, write_run
from launcher.api.run import Run
from launcher.api.training import train_anew
from launcher.data.schema import DataFacts
from launcher.errors import RunFailed
from launcher.files import local_path
from launcher.plan.schema import Plan
from launcher.run.create import check_unused, new_folder
from launcher.spec.compose import compose, label
from launcher.tasks import kind_of
from launcher.units import counted

_CANNOT_SHOW = (
    "GPU memory and speed, CUDA kernels and NCCL, the network between nodes, or how well the real model learns"
)


class Job:
    """A recipe, hardware and overrides, composed and checked. What cannot work raises `Refusal`."""

    def __init__(
        self,
        recipe: Name | None = None,
        hardware: Name | None = None,
        overrides: Overrides = (),
        *,
        display: Display | None = None,
    ) -> None:
        arguments = as_overrides(overrides, recipe=recipe, hardware=hardware)
        self.spec, self.name, self.display = compose(arguments), label(arguments), display or Display()
        self._sets_length = sets_length(arguments)

    def __repr__(self) -> str:
        return f"<Job {self.name}>"

    def plan(self, out: Name | None = None) -> Plan:
        """Needs no GPU or weights, and no data but local rows with images or audio.

        With `out`, it writes the generated files there, ready to run.
        """
        if out is None:
            return plan_only(self.spec)
        path = local_path("--out", out)
        check_unused(path, replace_plan=True)
        plan = plan_only(self.spec.replace({"output_dir": str(path)}))
        unread = plan.model_copy(update={"data": None})  # the workers read the data as it is by then
        write_run(new_folder(plan.spec, ""), unread, with_job_script=plan.spec.hardware.is_cluster)
        return plan

    def prepare(self) -> DataFacts:
        """Fetch the model and tokenise the data, so that the run needs no network."""
        kind, say = kind_of(self.spec), self.display.say
        kind.require_language_model(self.spec, "fetches its own model and data, so there is nothing to prepare.")
        spec = kind.resolve(self.spec, fetch=True)
        with self.display.tokenising() as progress:
            prepared = kind.prepare(spec, progress)
        assert prepared
        spec = kind.with_data(spec, prepared)
        warnings, data = kind.fetch(spec, prepared), prepared.facts
        say(f"Model: {spec.model.name}" + (f" at {spec.model.revision}" if spec.model.revision else ""))
        for note, cache in zip(data.notes, (*data.train_caches, data.eval_cache), strict=False):
            say(f"Data: {note}, in {cache}")
        for notice in (*data.notices, *warnings):
            self.display.warn(notice)
        say(
            f"Ready: {counted(data.examples, 'example')} and {counted(data.tokens, 'token')}. The run needs no network."
        )
        return data

    def rehearse(self) -> None:
        """Run the planned strategy for a few steps on the CPU, with a shrunken model."""
        self.display.plan(plan := self.plan())
        from launcher.plan.rehearsal import stage

        scratch, keeps_logs = Path(tempfile.mkdtemp(prefix="launch-rehearsal-")), False
        try:
            small, notes = stage(plan, scratch, *kind_of(self.spec).stand_ins(plan, scratch))
            self.display.say("\n  ".join(["\nRehearsal", *notes]))
            train_anew(plan_to_train_here(small, self.display), "rehearsal", self.display)
        except RunFailed:
            keeps_logs = True
            raise
        finally:
            if not keeps_logs:
                shutil.rmtree(scratch)
        self.display.say(f"\nThe rehearsal passed, and its files are removed. It cannot show {_CANNOT_SHOW}.")

    def train(self) -> Run:
        """On this machine, in processes of its own, until it ends or is stopped. A failure raises `RunFailed`."""
        self.display.plan(plan := plan_to_train_here(self.spec, self.display))
        return Run(train_anew(plan, self.name, self.display).path, display=self.display)

    def evaluate(self) -> dict[str, float]:
        """The model as it is, on the examples that a run would hold out."""
        return evaluate_as_it_is(self.spec, self.display, self._sets_length).metrics

    def submit(self, after: Run | Name | None = None) -> Run:
        """Send it to Slurm, to start once the run `after` has finished."""
        before = submitting.predecessor(os.fspath(after) if after else None)
        self.display.plan(plan := submitting.job_plan(self.spec, before, self.display))
        return Run(submitting.submit(plan, self.name, before, self.display).path, display=self.display)
