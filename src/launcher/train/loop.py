"""The training loop. It knows no strategy and no model by name."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from launcher.data.micro_batches import MicroBatcher
from launcher.data.order import Indices, Order
from launcher.errors import RunError
from launcher.run.checkpoints import Checkpoint, Counters, best_kept
from launcher.run.failure import TRIAL
from launcher.run.schedule import is_due, learning_rate
from launcher.tasks.own import evaluation_indices
from launcher.tasks.protocol import Split, Task
from launcher.tasks.root import to_device
from launcher.tasks.seeds import seed_step
from launcher.train.best import note_evaluation, start_again
from launcher.train.checkpoint import Checkpointer
from launcher.train.optimizer import clear_moments
from launcher.train.reporter import Reporter
from launcher.train.strategies.base import Strategy
from launcher.train.watchdog import SLOW_PHASES, Watchdog

_EVAL_EXAMPLES_PER_RANK = 64  # at a time


@dataclass
class MicroBatch:
    content: Any
    """On the host until its turn, since the plan leaves room on the device for one."""
    count: int
    """Its targets; none for a filler, which keeps ranks in lockstep."""

    @property
    def weight(self) -> float:
        return 1.0 if self.count else 0.0


class Loop:
    def __init__(
        self, task: Task, strategy: Strategy, checkpointer: Checkpointer, reporter: Reporter, watchdog: Watchdog
    ) -> None:
        self.task, self.strategy, self.checkpointer = task, strategy, checkpointer
        self.reporter, self.watchdog = reporter, watchdog
        self.plan, self.spec, self.group = strategy.plan, strategy.plan.spec, strategy.group
        self.order = Order(task.sizes("train"), self.spec.train, task.mixture())
        self.evaluated = np.asarray(evaluation_indices(task, self.spec), dtype=np.int64)
        splits: list[Split] = ["train", "eval"] if len(self.evaluated) else ["train"]
        self.examples = {split: task.examples(split) for split in splits}
        # Examples are dealt to context groups, whose ranks all take the same ones.
        context = self.plan.context_size
        self.data_group, firsts = self.group.rank // context, self.plan.ranks[::context]
        shares, budgets = (
            [each.share * context for each in firsts],
            [each.micro_batch_tokens * context for each in firsts],
        )
        self.batchers = {
            split: MicroBatcher(np.asarray(task.costs(split), dtype=np.int64), shares, budgets, task.pads)
            for split in splits
        }
        two_fit = 2 * self.batchers["train"].sizes.min() <= budgets[self.data_group]
        self.fillers = [task.filler()] * (2 if two_fit else 1)  # BatchNorm rejects a batch of one

    def _batch_of(self, examples: list[Any]) -> MicroBatch:
        batch = self.task.collate(examples or self.fillers)
        return MicroBatch(batch, int(self.task.count(batch)) if examples else 0)

    def _collate(self, split: Split, indices: Sequence[int]) -> MicroBatch:
        return self._batch_of([self.examples[split][index] for index in indices])

    def _micro_batches(self, split: Split, indices: Indices) -> list[MicroBatch]:
        return [self._collate(split, batch) for batch in self.batchers[split].split(indices)[self.data_group]]

    def _sum_over(
        self, batches: list[MicroBatch], run: Callable[[MicroBatch, bool], dict[str, Tensor]]
    ) -> tuple[dict[str, torch.Size], Tensor]:
        """The shapes of the task's sums, and their values in one row, the loss first. They stay on the device."""
        shapes, rows = {}, []
        for index, batch in enumerate(batches):
            is_last = index == len(batches) - 1
            sums = run(MicroBatch(to_device(batch.content, self.group.device.torch), batch.count), is_last)
            shapes = {name: sums[name].shape for name in ("loss", *sorted(sums.keys() - {"loss"}))}
            rows.append(torch.cat([sums[name].detach().float().flatten() for name in shapes]) * batch.weight)
            self.watchdog.heartbeat()
        return shapes, torch.stack(rows).sum(dim=0, dtype=torch.float64)

    def _metrics(self, shapes: dict[str, torch.Size], means: NDArray[np.float64]) -> dict[str, float]:
        parts = np.split(means, np.cumsum([shape.numel() for shape in shapes.values()])[:-1])
        named = zip(shapes.items(), parts, strict=True)
        return self.task.metrics({name: part.reshape(shape) if shape else part.item() for (name, shape), part in named})

    def _train_on(self, batches: list[MicroBatch], weight: float, rate: float) -> tuple[dict[str, float], float]:
        shapes, sums = self._sum_over(
            batches, lambda batch, last: self.strategy.accumulate(batch.content, weight * batch.weight, last)
        )
        totals, norm = self.strategy.update(sums, rate)
        return self._metrics(shapes, np.array(totals) * weight), norm

    def trial(self) -> None:
        """Steps that change nothing: the first makes the optimizer's state, the second reaches peak memory."""
        self.watchdog.enter(TRIAL, patience=SLOW_PHASES)
        most = self.spec.train.global_batch_size or len(self.order.sizes)
        spare = (
            1 if self.plan.mesh.data_groups > 1 else 0
        )  # ranks are balanced by tokens, so one may get an example more
        share = self.batchers["train"].speeds[self.data_group]
        fullest = self.batchers["train"].worst_case(self.data_group, math.ceil(most * share) + spare)
        buffers = [(buffer, buffer.clone()) for buffer in self.strategy.root.buffers()]
        steps: list[list[list[int]]] = [[[]], [fullest[:most]] if self.plan.one_pass else [[], fullest[:most]]]
        for step in steps:
            totals, norm = self._train_on([self._collate("train", indices) for indices in step], 0.0, 0.0)
            self._check_finite(totals["loss"], norm, "before any training")
        for buffer, before in buffers:
            buffer.copy_(before)
        clear_moments(self.strategy.optimizer, self.strategy.moment_names)  # some take in the weight decay
        self.watchdog.enter("the trial save", patience=SLOW_PHASES)
        self.checkpointer.trial()

    def _check_finite(self, loss: float, norm: float, when: str) -> None:
        if math.isfinite(loss) and math.isfinite(norm):
            return
        advice = (
            "Use precision=bf16 or fp32."
            if self.plan.precision == "fp16"
            else "Lower train.lr, or look at that step's examples."
        )
        what = f"the loss is {loss}" if not math.isfinite(loss) else f"the gradient norm is {norm}"
        raise RunError(f"{what} {when}.", "It did not reach the weights.", advice)

    def _means(self, rounds: Iterable[list[MicroBatch]]) -> dict[str, float]:
        """Over all ranks, with no gradient."""
        self.strategy.module.eval()
        total, count = None, 0
        for own in rounds:
            shapes, sums = self._sum_over(own, lambda batch, _: self.strategy.evaluate(batch.content))
            total, count = sums if total is None else total + sums, count + sum(batch.count for batch in own)
        assert total is not None
        *totals, count_over_ranks = self.group.sum_tensor(torch.cat([total, total.new_tensor([count])]))
        self.strategy.end_evaluation()
        self.strategy.module.train()
        return self._metrics(shapes, np.array(totals) / max(count_over_ranks, 1))

    def _measure(self, examples: list[Any], sizes: Sequence[int]) -> dict[str, float]:
        batcher = replace(self.batchers["train"], sizes=np.asarray(sizes, dtype=np.int64))
        own = batcher.split(np.arange(len(examples)))[self.data_group]
        return self._means([[self._batch_of([examples[index] for index in batch]) for batch in own]])

    def evaluate(self) -> dict[str, float]:
        self.watchdog.enter("evaluation")
        self.task.before_passes("eval", self.evaluated.tolist(), self._measure)
        size = _EVAL_EXAMPLES_PER_RANK * self.group.size
        rounds = (
            self._micro_batches("eval", self.evaluated[at : at + size]) for at in range(0, len(self.evaluated), size)
        )
        return {f"eval_{name}": value for name, value in self._means(rounds).items()}

    def _eval_fingerprint(self) -> str:
        return f"{len(self.evaluated)} of {self.task.evaluation_fingerprint()}"

    def resume(self, counters: Counters, checkpoint: Checkpoint) -> None:
        """Restore it, and see that the losses which later ones are compared with are of today's evaluation data."""
        best, is_evaluated = best_kept(self.strategy.folder), len(self.evaluated) > 0
        has_new_data = is_evaluated and counters.eval_fingerprint != self._eval_fingerprint()
        losses = {}
        if has_new_data:  # nothing has been restored yet
            counters.eval_loss_before, counters.eval_fingerprint = (
                self.evaluate()["eval_loss"],
                self._eval_fingerprint(),
            )
        if has_new_data and best and best.step < checkpoint.step and not best.damage():
            self.checkpointer.restore(best.path, weights_only=True)
            losses[best.step] = self.evaluate()["eval_loss"]
        self.watchdog.enter("loading", patience=SLOW_PHASES)
        self.checkpointer.restore(checkpoint.path)
        has_lost_best = self.spec.checkpoint.keep_best and counters.best_step and not best
        if has_new_data or (has_lost_best and is_evaluated):
            start_again(counters, losses | {checkpoint.step: self.evaluate()["eval_loss"]})
            why = "Evaluated anew" if has_new_data else "The best step's checkpoint was not kept"
            self.reporter.note(
                f"{why}, so the lowest loss so far is {counters.best_eval_loss:.4f}, at step {counters.best_step}."
            )

    def _step(self, counters: Counters) -> dict[str, Any]:
        step, started = counters.step + 1, time.perf_counter()
        self.watchdog.enter("training", step)
        seed_step(self.spec.train.seed, step, self.group.rank)
        indices = self.order.step(step)
        self.task.before_passes("train", indices.tolist(), self._measure)
        batches = self._micro_batches("train", indices)
        (targets,) = self.group.sum([sum(batch.count for batch in batches)])
        rate = learning_rate(self.spec.train, step, self.order.total_steps)
        ready = time.perf_counter()
        means, norm = self._train_on(batches, 1 / max(targets, 1), rate)
        ended = time.perf_counter()

        overflowed = self.plan.precision == "fp16" and not math.isfinite(norm) and counters.loss_scale > 2
        self._check_finite(means["loss"], 0.0 if overflowed else norm, f"in step {step}")
        counters.step, counters.updates = step, counters.updates if overflowed else counters.updates + 1
        counters.good_steps = 0 if overflowed else counters.good_steps + 1
        counters.loss_scale = self.strategy.loss_scale()
        line = {"step": step, **means, "grad_norm": None if overflowed else norm, "lr": rate}
        line |= {
            "tokens": int(self.order.sizes[indices].sum()),
            "targets": int(targets) // self.plan.context_size,
            "seconds": ended - started,
            "compute_seconds": ended - ready,
            "time": time.time(),
        }
        return line | (
            {"loss_scale": counters.loss_scale, "skipped": overflowed} if self.plan.precision == "fp16" else {}
        )

    def run(self, counters: Counters) -> bool:
        """Train to the last step or until asked to end or stop, and save a checkpoint. Returns whether it finished."""
        spec, total = self.spec, self.order.total_steps
        before = self.evaluate() if len(self.evaluated) and counters.step == 0 else {}
        if before:
            counters.eval_loss_before, counters.eval_fingerprint = before["eval_loss"], self._eval_fingerprint()
            self.reporter.note(
                f"Evaluation loss before training: {before['eval_loss']:.4f}", eval_loss=before["eval_loss"]
            )
        evaluated_at = saved_at = time.monotonic()
        while counters.step < total:
            line = self._step(counters)
            now, last = time.monotonic(), counters.step == total
            reason, stale = self.task.on_step(dict(line)), None
            # Clocks and signals differ from rank to rank, so they vote.
            ends, stop, evaluate, save = self.group.sum(
                [
                    bool(reason),
                    self.watchdog.stop_requested.is_set()
                    or (self.group.is_first and self.strategy.folder.stop_file.exists()),
                    last or is_due(spec.eval.every, counters.step, self.order, now - evaluated_at),
                    last or is_due(spec.checkpoint.every, counters.step, self.order, now - saved_at),
                ]
            )
            if counters.step == 1 and before:
                line["eval_loss_before"] = before["eval_loss"]
            if (evaluate or ends) and len(self.evaluated):
                line |= self.evaluate()
                evaluated_at = time.monotonic()
                stale = note_evaluation(counters, line["eval_loss"], spec.eval.patience)
                reason = self.task.on_evaluation(dict(line)) or reason or stale
                (ends,) = self.group.sum([bool(reason)])
            self.reporter.step(line)
            counters.ended_of = total if ends and not last else None
            if counters.ended_of:
                reason = next(filter(None, self.group.gather(reason and str(reason))))
                who = "eval.patience" if reason == stale else "The task"
                self.reporter.note(f"{who} ends the run after step {counters.step}: {reason}", step=counters.step)
            if save or stop or ends or (spec.checkpoint.keep_best and counters.best_step == counters.step):
                self.watchdog.enter("saving", patience=SLOW_PHASES)
                self.checkpointer.save(counters)
                self.reporter.note(f"Saved checkpoint step-{counters.step}.", kind="saved", step=counters.step)
                saved_at = time.monotonic()
            if ends:
                return True
            if stop and not last:
                return False
        return True
