"""A run folder, and what can be done with it."""

from __future__ import annotations

import os
import shlex
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from launcher.api import evaluating, exporting, remote, resuming
from launcher.api.display import Display
from launcher.api.overrides import Name, Overrides, as_overrides
from launcher.data.media.items import Attachment
from launcher.errors import Refusal
from launcher.files import local_path
from launcher.models.heads import head_of
from launcher.plan.schema import Plan
from launcher.run import store
from launcher.run.checkpoints import Checkpoint, choose, result_choice
from launcher.run.evaluation import Evaluation
from launcher.run.folder import RunFolder
from launcher.run.summary import Summary, summarise
from launcher.schedulers import scheduler_of
from launcher.spec.compose import compose
from launcher.spec.layers import Override, key_of
from launcher.tasks import kind_of

BASE_KEYS = ("model.name", "model.revision")
RESULT = "result"
"""The checkpoint that `model/` is made from: the last, or under `eval.patience` the best."""
_ACTIVE = ("starting", "running")


class Run:
    """A run that exists on disk, whether it is queued, running or over: watch, resume, evaluate or export it."""

    def __init__(self, path: Name, *, display: Display | None = None) -> None:
        """By its path, or its name under ./runs. The folder of all stages is always the one whose turn it is."""
        self.display, self._named = display or Display(), RunFolder.existing(os.fspath(path))
        self._follows_stages = bool(self._named.stages()) and self._named.path.name != Path(path).name

    @classmethod
    def fetch(cls, url: str, output_dir: Name | None = None, *, display: Display | None = None) -> Run:
        """From its `checkpoint.copy_to`, into `output_dir` or the folder that it had."""
        run = cls(store.fetch(url, local_path("output_dir", output_dir) if output_dir else None), display=display)
        run.display.say(f"The run at {url} is in {run.path}")
        return run

    @property
    def folder(self) -> RunFolder:
        return self._named.current_stage() if self._follows_stages else self._named

    @property
    def path(self) -> Path:
        return self.folder.path

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def plan(self) -> Plan:
        return self.folder.plan()

    def metrics(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`."""
        return self.folder.metrics()

    def status(self) -> Summary:
        return summarise(self.folder)

    def resume(
        self,
        hardware: Name | None = None,
        overrides: Overrides = (),
        *,
        allow_changes: bool = False,
        start: bool = True,
    ) -> Run:
        """Go on from the last checkpoint: here, or in a new job if it ran in one."""
        resuming.resume(self.folder, as_overrides(overrides, hardware=hardware), allow_changes, not start, self.display)
        return self

    def stop(self, wait: bool = True) -> Summary:
        """Save a checkpoint after the current step, and stop."""
        folder, summary, say = self.folder, self.status(), self.display.say
        if summary.state == "queued" and (job := folder.status().job):
            scheduler_of(self.plan().spec.hardware).cancel(job)
            folder.set_status(state="stopped")
            say(f"Cancelled job {job}, which " + ("was waiting." if summary.step else "had not begun to train."))
            return summary.model_copy(update={"state": "stopped"})
        if summary.state not in _ACTIVE and not folder.is_in_use():
            raise Refusal(f"{folder.path} is not running: it is {summary.state}.")
        say("Asked the run to save a checkpoint after this step and stop.")
        while summary.state in _ACTIVE or folder.is_in_use():
            folder.request_stop()  # again and again, since an attempt that is only beginning clears it
            if summary.place:
                scheduler_of(self.plan().spec.hardware).ask_to_stop(folder.status().job or "")
            if not wait:
                return summary
            time.sleep(3 if summary.place else 0.5)
            summary = self.status()
            if summary.state == "queued" and summary.place:  # a pod was evicted in the meantime
                return self.stop()
        resume = f" Continue with: launch resume {shlex.quote(str(self.path))}" if summary.state == "stopped" else ""
        say(
            f"The run failed: {summary.failure}"
            if summary.failure
            else f"The run is {summary.state} at step {summary.step}.{resume}"
        )
        return summary

    def evaluate(
        self,
        hardware: Name | None = None,
        overrides: Overrides = (),
        *,
        checkpoint: str | int = RESULT,
        tuned: bool = True,
        rows: Name | None = None,
    ) -> dict[str, float]:
        """`eval_loss` and any other metrics, on the held-out data or on `eval.path`. It runs on this machine.

        Each example's own loss goes to the file `rows`, for the training data too.
        """
        return self.evaluations(hardware, overrides, checkpoint=checkpoint, tuned=[tuned], rows=rows)[0].metrics

    def evaluations(
        self,
        hardware: Name | None = None,
        overrides: Overrides = (),
        *,
        checkpoint: str | int = RESULT,
        tuned: Sequence[bool] = (False, True),
        rows: Name | None = None,
    ) -> list[Evaluation]:
        """Before and after, with the generated answers where `eval.score` asks for them."""
        changes = as_overrides(overrides, hardware=hardware)
        if self.plan().spec.hardware.is_cluster and "hardware" not in map(key_of, changes):
            changes = [*as_overrides((), hardware="auto"), *changes]
        plan, chosen = self._at(checkpoint, changes, evaluating.KEYS)
        keeps_limit, target = evaluating.sets_length(changes), local_path("--rows", rows) if rows else None
        return evaluating.evaluate(self.folder, plan, chosen, sorted(tuned), self.display, keeps_limit, target)

    def export(
        self,
        out: Name | None = None,
        *,
        checkpoint: str | int = RESULT,
        dtype: Literal["fp32", "bf16", "fp16"] | None = None,
        overrides: Overrides = (),
        push: str | None = None,
        public: bool = False,
        replace: bool = False,
        proof: bool = True,
    ) -> Path:
        """Write a merged model, prove it, and upload it to the repository `push`.

        `checkpoint` is `last`, `best` or a step; `model.name` finds a moved base. `replace` lets the upload take the
        place of another model.
        """
        if (public or replace) and not push:
            raise Refusal(f"--{'public' if public else 'replace'} is for the repository of --push.")
        if dtype not in (None, "fp32", "bf16", "fp16"):
            raise Refusal(f"dtype is fp32, bf16 or fp16, not {dtype!r}.")
        target = local_path("--out", out) if out else None
        plan, chosen = self._at(checkpoint, as_overrides(overrides))
        export = exporting.Export(self.folder, plan, chosen, dtype, proof, self.display)
        return export.push(target, push, public, replace) if push else export.write(target)

    def generate(
        self,
        prompts: str | Sequence[str],
        *,
        checkpoint: str | int = RESULT,
        tuned: bool = True,
        max_tokens: int = 128,
        temperature: float = 0.0,
        overrides: Overrides = (),
        images: Sequence[str | Path] = (),
        audio: Sequence[str | Path] = (),
    ) -> Any:
        """The answer to a prompt, or a list of them for several. Without `tuned`, the base model's.

        The files of `images` and `audio` go before each prompt.
        """
        spec, asked = self.plan().spec, [prompts] if isinstance(prompts, str) else list(prompts)
        kind_of(spec).require_language_model(spec, "is not a language model that this command can prompt.")
        if not head_of(spec).predicts_tokens:
            raise Refusal(
                f"objective={spec.objective} trains a model that scores text and writes none.",
                "model/README.md shows how to load it.",
            )
        if not all(isinstance(each, str) for each in asked):
            raise Refusal("a prompt is text, which is laid out as a user's message. Lists of messages are not taken.")
        if max_tokens < 1 or not 0 <= temperature < float("inf") or not asked or not all(asked):
            raise Refusal("prompts cannot be empty, --max-tokens must be 1 or more, and --temperature 0 or more.")
        plan, chosen = self._at(checkpoint, as_overrides(overrides))
        if isinstance(images, str | Path) or isinstance(audio, str | Path):
            raise Refusal("images and audio are lists of paths.")
        media = [
            *(Attachment("image", str(each)) for each in images),
            *(Attachment("audio", str(each)) for each in audio),
        ]
        path = chosen.path if tuned else None
        said = kind_of(spec).generate(self.folder, plan, path, asked, max_tokens, temperature, media)
        return said[0] if isinstance(prompts, str) else said

    def _at(
        self, checkpoint: str | int, changes: list[Override], free: tuple[str, ...] = BASE_KEYS
    ) -> tuple[Plan, Checkpoint]:
        """With the plan as `changes` have it, which may set only the `free` keys."""
        remote.refuse_here(self.folder)
        plan = self.plan()
        if others := [key_of(each) for each in changes if not key_of(each).startswith(free)]:
            raise Refusal(f"{others[0]} cannot change what was trained.", "model.name can say where its base is now.")
        if changes:
            plan = plan.model_copy(update={"spec": compose(changes, base=plan.spec)})
        if checkpoint == RESULT:
            checkpoint = result_choice(self.folder)
        chosen, notes = choose(self.folder, str(checkpoint))
        for note in notes:
            self.display.warn(note)
        kind_of(plan.spec).check_base(
            plan.spec, chosen.manifest(), is_named_anew=any(key_of(each) in BASE_KEYS for each in changes)
        )
        return plan, chosen
