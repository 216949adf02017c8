"""The training loop. It knows no strategy, no model and no kind of data by name."""

import json
import math
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from launcher.data.step_sources.base import Selection, Worker
from launcher.errors import RunError, StepFailed
from launcher.mesh import SINGLE
from launcher.plan.trial import tries_fullest
from launcher.run.checkpoints import Checkpoint, Counters, best_kept
from launcher.run.evaluation import shown_loss
from launcher.run.failure import TRIAL
from launcher.run.schedule import is_due, learning_rate
from launcher.tasks.protocol import Task
from launcher.tasks.seeds import seed_step
from launcher.tasks.splits import evaluation_examples, make_step_source
from launcher.train.best import note_evaluation, start_again
from launcher.train.checkpoint import Checkpointer
from launcher.train.optimizer import clear_moments
from launcher.train.passes import Check, MicroBatch, Passes
from launcher.train.reporter import Reporter
from launcher.train.strategies.base import Strategy
from launcher.train.watchdog import SLOW_PHASES, Watchdog

_EVAL_EXAMPLES_PER_RANK = 64  # at a time
_LEAST_LOSS_SCALE = 2  # an overflow at this scale is the model's own, and no scaling would cure it


class Loop:
    """Takes a run's steps, and evaluates and saves between them. Every rank has one.

    Once the model is placed, call `trial` and `start_source`, then `resume` if there is a checkpoint, then `run`.
    In each step the `StepSource` gives the examples, the `Task` collates them and gives the loss, and the `Strategy`
    updates.
    """

    def __init__(
        self, task: Task, strategy: Strategy, checkpointer: Checkpointer, reporter: Reporter, watchdog: Watchdog
    ) -> None:
        self.task, self.strategy, self.checkpointer = task, strategy, checkpointer
        self.reporter, self.watchdog = reporter, watchdog
        self.plan, self.spec, self.group = strategy.plan, strategy.plan.spec, strategy.group
        self.source = make_step_source(task, self.spec)
        self.saved_step = 0
        self.held_out = evaluation_examples(task, self.spec)
        self.passes = Passes(task, strategy, int(self.source.largest().costs.min()), watchdog.heartbeat)

    def trial(self) -> None:
        """Steps that change nothing: the first makes the optimizer's state, and any second reaches peak memory."""
        self.watchdog.enter(TRIAL, patience=SLOW_PHASES)
        buffers = [(buffer, buffer.clone()) for buffer in self.strategy.root.buffers()]
        steps = [[self.passes.filler()]]
        if tries_fullest(self.plan):
            fullest = self.passes.fullest(self.source.largest(), self.source.most_examples)
            # Where a step can have several micro-batches, the fullest may run beside an earlier one's gradients.
            steps.append([fullest] if self.plan.one_pass else [self.passes.filler(), fullest])
        for batches in steps:
            totals, grad_norm = self.passes.train_step(batches, weight=0.0, lr=0.0)
            self._check_finite(totals["loss"], grad_norm, "before any training")
        for buffer, before in buffers:
            buffer.copy_(before)
        clear_moments(self.strategy.optimizer, self.strategy.moment_names)  # some take in the weight decay
        self.watchdog.enter("the trial save", patience=SLOW_PHASES)
        self._source_state()  # one that cannot be saved fails here, and not after hours
        self.checkpointer.trial()

    def start_source(self) -> None:
        self.watchdog.enter("starting the step source", patience=SLOW_PHASES)
        heartbeat, outputs = self.watchdog.heartbeat, self.passes.outputs
        self.source.start(Worker(self.strategy, heartbeat, self._waiting, self.reporter.note, outputs))

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        phase = self.watchdog.record.phase
        self.watchdog.enter(phase, patience=SLOW_PHASES)
        yield
        self.watchdog.enter(phase)

    def _check_finite(self, loss: float, grad_norm: float, when: str) -> None:
        if math.isfinite(loss) and math.isfinite(grad_norm):
            return
        advice = "Lower train.lr, or look at that step's examples."
        if self.plan.precision == "fp16":
            advice = "Use precision=bf16 or fp32."
        what = f"the loss is {loss}" if not math.isfinite(loss) else f"the gradient norm is {grad_norm}"
        raise RunError(f"{what} {when}.", "It did not reach the weights.", advice)

    def _source_state(self) -> str:
        """As JSON. A checkpoint keeps one for the run, so ranks that disagreed could not be resumed."""
        name = type(self.source).__name__
        try:
            state = json.dumps(self.source.state_dict())
        except (TypeError, ValueError) as error:
            raise RunError(f"the state of {name} cannot be saved: {error}.", "Use values that JSON can hold.") from None
        if len(set(self.group.gather(state))) > 1:
            raise RunError(f"the state of {name} differs between ranks.", "A step source must not depend on the rank.")
        return state

    def _means(self, examples: Selection) -> dict[str, float]:
        self.task.preview("eval", examples, self.passes.measure)
        size, parts, first = _EVAL_EXAMPLES_PER_RANK * self.group.size, [], 0
        sources: dict[Any, int] = self.task.evaluation_sources() if examples is self.held_out else {}
        for name, count in (sources or {None: len(examples)}).items():
            own, first = examples.take(slice(first, first + count)), first + count
            parts += [(name, own.take(slice(start, start + size))) for start in range(0, len(own), size)]
        return self.passes.means(parts)

    def evaluate(self) -> dict[str, float]:
        self.watchdog.enter("evaluation")
        return {f"eval_{name}": value for name, value in self.source.evaluate(self.held_out, self._means).items()}

    def _eval_fingerprint(self) -> str:
        return f"{len(self.held_out)} of {self.task.evaluation_fingerprint()}"

    def _evaluate_untuned(self, counters: Counters) -> float:
        counters.eval_loss_before = self.evaluate()["eval_loss"]
        counters.eval_fingerprint = self._eval_fingerprint()
        return counters.eval_loss_before

    def resume(self, counters: Counters, checkpoint: Checkpoint) -> None:
        """Restore it, and see that the losses which later ones are compared with are of today's evaluation data."""
        best = best_kept(self.strategy.folder)
        has_new_data = bool(self.held_out) and counters.eval_fingerprint != self._eval_fingerprint()
        losses = {}
        if has_new_data:
            self._evaluate_untuned(counters)  # nothing has been restored yet
        if has_new_data and best and best.step < checkpoint.step and not best.damage():
            self.checkpointer.restore(best.path, weights_only=True)
            losses[best.step] = self.evaluate()["eval_loss"]
        self.watchdog.enter("loading", patience=SLOW_PHASES)
        self.checkpointer.restore(checkpoint.path)
        has_lost_best = self.spec.checkpoint.keep_best and counters.best_step and not best
        if has_new_data or (has_lost_best and self.held_out):
            start_again(counters, losses | {checkpoint.step: self.evaluate()["eval_loss"]})
            why = "Evaluated anew" if has_new_data else "The best step's checkpoint was not kept"
            self.reporter.note(
                f"{why}, so the lowest loss so far is {counters.best_eval_loss:.4f}, at step {counters.best_step}."
            )

    def _update(
        self, counters: Counters, batches: list[MicroBatch], weight: float, lr: float, check: Check | None
    ) -> dict[str, Any]:
        """One optimizer update. Returns its part of the step's line."""
        means, grad_norm = self.passes.train_step(batches, weight, lr, check)
        scales_loss = self.plan.precision == "fp16"
        is_skipped = scales_loss and not math.isfinite(grad_norm) and counters.loss_scale > _LEAST_LOSS_SCALE
        self._check_finite(means["loss"], 0.0 if is_skipped else grad_norm, f"in step {counters.step + 1}")
        counters.loss_scale = self.strategy.loss_scale()
        if is_skipped:
            counters.good_steps = 0
        else:
            counters.updates += 1
            counters.good_steps += 1
        scaling = {"loss_scale": counters.loss_scale, "skipped": is_skipped} if scales_loss else {}
        return {**means, "grad_norm": None if is_skipped else grad_norm, **scaling}

    def _step(self, counters: Counters) -> dict[str, Any]:
        """Returns its line of `metrics.jsonl`. Where it has several updates, that is of the last."""
        step, started = counters.step + 1, time.perf_counter()
        self.watchdog.enter("training", step)
        seed_step(self.spec.train.seed, step, rank=0)  # a source that draws random numbers draws the same on each rank
        examples = self.source.step(step)
        seed_step(self.spec.train.seed, step, self.group.rank)
        self.task.preview("train", examples, self.passes.measure)
        batches = self.passes.micro_batches(examples)
        if self.task.reads_files and (upcoming := self.source.upcoming(step + 1)):
            self.passes.read_ahead(upcoming)
        (targets,) = self.group.sum([sum(batch.count for batch in batches)])
        lr = learning_rate(self.spec.train, step, self.source.total_steps)
        ready = time.perf_counter()
        for number in range(self.source.updates):
            check = partial(self.source.check, step=step) if self.source.checks_passes and number == 0 else None
            update = self._update(counters, batches, 1 / max(targets, 1), lr, check)
        counters.step, ended = step, time.perf_counter()
        self.reporter.watch_for_spike(step, update["loss"], partial(self._rows_of, examples))
        return {
            "step": step,
            **update,
            "lr": lr,
            "tokens": int(examples.sizes.sum()),
            "targets": int(targets) // self.plan.context_size,
            "seconds": ended - started,
            "compute_seconds": ended - ready,
            "time": time.time(),
            **self.source.metrics(),
        }

    def _step_or_save(self, counters: Counters) -> dict[str, Any]:
        """A lone worker whose pass runs out of memory saves the step before. Others would wait in a collective."""
        if self.group.size > 1 or self.plan.strategy != SINGLE.name:
            return self._step(counters)
        state, self.passes.has_updated = self._source_state(), False
        try:
            return self._step(counters)
        except torch.OutOfMemoryError as error:
            traceback.clear_frames(error.__traceback__)  # they hold the activations
            if counters.step > self.saved_step and not self.passes.has_updated:
                self._save(counters, state)
                self.watchdog.enter("training")
            raise

    def _rows_of(self, examples: Selection) -> list[str]:
        pairs = zip(examples.indices.tolist(), map(self.task.origin, examples), strict=True)
        return list(dict.fromkeys(str(origin or f"example {index + 1}") for index, origin in pairs))

    def _on_any_rank(self, *conditions: object) -> list[bool]:
        """Clocks and signals differ from rank to rank, so they vote."""
        return [votes > 0 for votes in self.group.sum([bool(each) for each in conditions])]

    def _is_asked_to_stop(self) -> bool:
        has_stop_file = self.group.is_first and self.strategy.folder.stop_file.exists()
        return self.watchdog.stop_requested.is_set() or has_stop_file

    def _save(self, counters: Counters, source_state: str | None = None) -> None:
        self.watchdog.enter("saving", patience=SLOW_PHASES)
        self.checkpointer.save(counters, json.loads(source_state or self._source_state()))
        self.saved_step = counters.step
        self.reporter.note(f"Saved checkpoint step-{counters.step}.", kind="saved", step=counters.step)

    def run(self, counters: Counters) -> bool:
        """Train to the last step or until asked to end or stop, and save a checkpoint. Returns whether it finished.

        The task or `eval.patience` may end a run, which then has its result. A run that is stopped is to be resumed.
        """
        self.saved_step = counters.step
        try:
            return self._run(counters)
        except StepFailed as failure:
            if counters.step > self.saved_step:
                self._save(counters)
            kept = f"Step {counters.step} is saved, and `launch resume` goes on from it." if counters.step else ""
            raise RunError(failure.problem, *failure.details, kept) from None

    def _evaluate_after(self, line: dict[str, Any]) -> dict[str, float]:
        try:
            return self.evaluate()
        except StepFailed:
            self.reporter.step(line)  # the step itself stands
            raise

    def _run(self, counters: Counters) -> bool:
        spec, total = self.spec, self.source.total_steps
        if self.held_out and counters.step == 0:
            loss = self._evaluate_untuned(counters)
            self.reporter.note(f"Evaluation {shown_loss(spec, loss, ' before training: ')}", eval_loss=loss)
        evaluated_at = saved_at = time.monotonic()
        while counters.step < total:
            line = self._step_or_save(counters)
            now, is_last = time.monotonic(), counters.step == total
            end_reason, out_of_patience = self.task.on_step(dict(line)), None
            ends, stops, evaluates, saves = self._on_any_rank(
                end_reason,
                self._is_asked_to_stop(),
                is_last or is_due(spec.eval.every, counters.step, self.source, now - evaluated_at),
                is_last or is_due(spec.checkpoint.every, counters.step, self.source, now - saved_at),
            )
            if self.held_out and counters.step == 1:
                line["eval_loss_before"] = counters.eval_loss_before
            if self.held_out and (evaluates or ends):
                line |= self._evaluate_after(line)
                evaluated_at = time.monotonic()
                out_of_patience = note_evaluation(counters, line["eval_loss"], spec.eval.patience)
                end_reason = self.task.on_evaluation(dict(line)) or end_reason or out_of_patience
                (ends,) = self._on_any_rank(end_reason)
            self.reporter.step(line)

            counters.ended_of = total if ends and not is_last else None
            if counters.ended_of:
                reason = next(filter(None, self.group.gather(end_reason and str(end_reason))))
                who = "eval.patience" if reason == out_of_patience else "The task"
                self.reporter.note(f"{who} ends the run after step {counters.step}: {reason}", step=counters.step)
            is_best = spec.checkpoint.keep_best and counters.best_step == counters.step
            if saves or stops or ends or is_best:
                self._save(counters)
                saved_at = time.monotonic()
            if ends:
                return True
            if stops and not is_last:
                return False
        return True
