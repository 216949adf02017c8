"""One rank's work from start to end: join, load, prove, resume, train, and write the result."""

import gc
import hashlib
import json
import os
from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from launcher.errors import RunError
from launcher.files import building_folder, write_atomically
from launcher.models.blocks import find_blocks
from launcher.models.loading.place import Placement
from launcher.models.stored_formats import quantized_apart, quantized_as
from launcher.models.with_loss import ModelWithLoss
from launcher.plan.schema import Plan
from launcher.render.deepspeed import INITIAL_SCALE_POWER
from launcher.results.card import write_card
from launcher.run.checkpoints import Checkpoint, Counters, checkpoint_path, choose, result_choice
from launcher.run.copying import Copier
from launcher.run.folder import RunFolder
from launcher.run.results import remove_earlier_results, worse_than_untuned
from launcher.run.resume import check_checkpoint
from launcher.run.trackers import tracking
from launcher.spec.quantities import seconds
from launcher.tasks import kind_of
from launcher.tasks.protocol import Task
from launcher.tasks.seeds import seed_everything
from launcher.train.checkpoint import Checkpointer
from launcher.train.group import Group
from launcher.train.kernel_cache import load_kernels, save_kernels
from launcher.train.loop import Loop
from launcher.train.proof import ParameterSizes, prove_placement
from launcher.train.reporter import Reporter
from launcher.train.row_losses import write_row_losses
from launcher.train.strategies import make_strategy
from launcher.train.strategies.base import Strategy
from launcher.train.watchdog import SLOW_PHASES, Watchdog
from launcher.transforms import Transforms
from launcher.transforms.base import Settings


def join(plan: Plan, watchdog: Watchdog) -> Group:
    """Meet the other ranks and test the connection, within `hardware.start_timeout`."""
    watchdog.enter("start-up", patience=seconds(plan.spec.hardware.start_timeout) / watchdog.timeout)
    group = Group(plan)
    group.barrier()  # by now rank 0 has begun the attempt
    watchdog.record_start()
    group.leave_hangs_to_the_watchdog()
    peers = group.gather((watchdog.record.host, os.getpid()))
    watchdog.neighbours = {
        rank: pid
        for rank, (_, pid) in enumerate(peers)
        if plan.ranks[rank].node == group.mine.node and rank != group.rank
    }
    return group


def _check_agreement(group: Group, watchdog: Watchdog, what: str, value: str) -> None:
    found = group.gather((value, watchdog.record.host))
    if odd := [f"rank {rank} on {host}" for rank, (each, host) in enumerate(found) if each != found[0][0]]:
        raise RunError(
            f"{odd[0]} sees another {what} than rank 0 on {found[0][1]}.", "All nodes must read the same files."
        )


def _beat_both_ways(heartbeat: Callable[[], None], block: nn.Module, inputs: Any, outputs: Any) -> None:
    """One pass over a very long sequence can outlast `hardware.hang_timeout`."""
    heartbeat()
    hidden = outputs[0] if isinstance(outputs, tuple) else outputs
    if isinstance(hidden, Tensor) and hidden.grad_fn:
        hidden.grad_fn.register_prehook(lambda _: heartbeat())


def _transforms(task: Task, model: nn.Module, strategy: Strategy) -> Transforms:
    plan = strategy.plan
    settings = Settings(
        device=strategy.group.device.torch,
        dtype=strategy.compute_dtype,
        quantized=quantized_as(plan.spec, plan.kept_format),
        quantized_apart=quantized_apart(plan.spec),
        packs_bytes=strategy.packs_bytes,
        fp8=plan.spec.speed.fp8,
        liger=plan.spec.speed.liger,
        fused=plan.fused,
        tiled=task.tokenwise(model) if plan.tiled_mlp else (),
        compile=plan.spec.speed.compile,
        checkpointed_blocks=plan.checkpointed_blocks,
        offloaded_blocks=plan.offloaded_blocks,
    )
    return Transforms(settings)


def _load(task: Task, strategy: Strategy, reporter: Reporter, watchdog: Watchdog) -> None:
    """Build the model, transform it, place and shard it a block at a time, and compare the outcome with the plan."""
    plan, spec, device = strategy.plan, strategy.plan.spec, strategy.group.device
    seed_everything(spec.train.seed)
    model = kind_of(spec).build_model(task, spec)
    load_kernels(plan, device.name)
    transforms = _transforms(task, model, strategy)
    transforms.apply(model)
    root = ModelWithLoss(task.loss, model, device.torch, strategy.compute_dtype).train()
    strategy.adopt(root, task.may_skip_parameters)
    blocks, sizes = find_blocks(model), ParameterSizes(plan.shard_size)
    for block in blocks.values():
        block.register_forward_hook(partial(_beat_both_ways, watchdog.heartbeat))

    def placed(unit: nn.Module, parameters: list[nn.Parameter]) -> None:
        if spec.lora.dora and not spec.model.adapter:
            from launcher.models.adapters import reset_magnitudes

            reset_magnitudes(unit, parameters)
        sizes.add(parameters)
        if unit is not model:
            strategy.shard(unit)
        watchdog.heartbeat()

    placement = Placement(device.torch, strategy.compute_dtype, strategy.trained_dtype, transforms.convert)
    placement.apply(model, list(blocks.values()), placed)
    strategy.wrap()
    strategy.group.leave_hangs_to_the_watchdog()
    device.release_cache()
    for note in dict.fromkeys(filter(None, strategy.group.gather(task.on_device(model, device.torch)))):
        reporter.note(note)
    prove_placement(strategy, sizes)
    reporter.note(f"Placement is as planned: {plan.strategy} on {plan.world_size} x {plan.device_type}.", "placed")


def _record_memory(folder: RunFolder, group: Group) -> None:
    measured, counts = group.device.peak_memory()
    entry = {
        "rank": group.rank,
        "predicted_bytes": group.mine.peak_bytes,
        "measured_bytes": measured,
        "measured": counts,
    }
    ranks = group.gather(entry)
    if group.is_first:
        write_atomically(folder.memory_file, json.dumps({"format": 1, "ranks": ranks}, indent=2) + "\n")


def train_steps(
    folder: RunFolder, plan: Plan, group: Group, watchdog: Watchdog, reporter: Reporter, copier: Copier | None = None
) -> tuple[int, bool]:
    """Returns the step reached, and whether that is the last."""
    _check_agreement(group, watchdog, "plan.json", hashlib.sha256(folder.plan_file.read_bytes()).hexdigest())
    if group.size > 1:
        reporter.note(
            f"All {group.size} ranks answer; a checked 4 MiB all-reduce took {group.test_all_reduce() * 1000:.0f} ms."
        )
    watchdog.enter("reading the data", patience=None)
    kind = kind_of(plan.spec)
    if changed := kind.changed_code(folder, plan.spec):
        reporter.note(f"{changed[0]} has changed or gone, so the copy in {folder.task_source} is used.")
    task = kind.task(folder, plan)
    fingerprint = task.fingerprint()
    _check_agreement(group, watchdog, "training data", fingerprint)

    watchdog.enter("loading", patience=SLOW_PHASES)
    strategy = make_strategy(plan, group, folder)
    checkpointer = Checkpointer(strategy, fingerprint, reporter.note, partial(kind.outputs, task, strategy))
    checkpointer.copier = copier
    counters = Counters(loss_scale=2.0**INITIAL_SCALE_POWER if plan.precision == "fp16" else 1.0)
    changes = []
    if checkpoint := checkpointer.find():
        manifest = checkpoint.manifest()
        changes = check_checkpoint(
            plan, manifest, fingerprint, allow_changes=checkpoint.step <= plan.changes_allowed_at
        )
        scaling = {} if manifest.precision == plan.precision else {"loss_scale": counters.loss_scale, "good_steps": 0}
        counters = manifest.counters.model_copy(update=scaling)
    if group.is_first and (changes or not checkpoint or not folder.inputs.is_dir()):
        kind.save_inputs(folder, plan.spec)
    loop = Loop(task, strategy, checkpointer, reporter, watchdog)
    if checkpoint and manifest.source_state:
        loop.source.load_state_dict(manifest.source_state)
    if counters.step >= loop.source.total_steps or counters.ended_of == loop.source.total_steps:
        return counters.step, True

    group.device.start_measuring()
    _load(task, strategy, reporter, watchdog)
    loop.trial()
    if group.is_first:
        save_kernels(plan, group.device.name, "start")
    with closing(loop.source):
        loop.start_source()
        if checkpoint:
            loop.resume(counters, checkpoint)
        else:
            watchdog.enter("checking the starting point", patience=None)
            kind.check_start(task, strategy, reporter.note)
        strategy.set_counters(counters)
        _record_memory(folder, group)
        # Or each full collection would walk the libraries' millions of objects, at another step on each rank.
        gc.freeze()
        reporter.begin(counters.step, loop.source.total_steps)
        with tracking(folder, plan) if group.is_first else nullcontext():
            finished = loop.run(counters)
            watchdog.enter("finishing", patience=None)
    gc.unfreeze()
    if group.is_first:  # with those of other shapes, such as an evaluation's
        save_kernels(plan, group.device.name, "end")
    _record_memory(folder, group)
    attempted = counters.step * loop.source.updates
    if plan.precision == "fp16" and (skipped := attempted - counters.updates) > 0:
        reporter.note(
            f"{skipped} of {attempted} steps were skipped while fp16's loss scale adjusted.", step=counters.step
        )
    return counters.step, finished


def _evaluate_only(folder: RunFolder, plan: Plan, group: Group, watchdog: Watchdog, reporter: Reporter) -> None:
    watchdog.enter("loading", patience=SLOW_PHASES)
    task, strategy = kind_of(plan.spec).task(folder, plan), make_strategy(plan, group, folder)
    checkpointer = Checkpointer(strategy, "", reporter.note)
    _load(task, strategy, reporter, watchdog)
    request = json.loads(folder.evaluation_request.read_bytes())
    loop = Loop(task, strategy, checkpointer, reporter, watchdog)
    with closing(loop.source):
        loop.start_source()
        for path in request["checkpoints"]:
            if path:
                checkpointer.restore(Path(path), weights_only=True)
            measured = {name: str(value) for name, value in (loop.evaluate() if loop.held_out else {}).items()}
            line: dict[str, object] = {"step": 0, "answers": [], **measured}
            if request["generate"]:
                reporter.note(f"Generating answers with {Path(path).name if path else 'the untuned model'}.")
                line["answers"] = kind_of(plan.spec).answers(task, strategy, watchdog.heartbeat)
            if group.is_first:
                folder.append(folder.metrics_file, line)
        if rows := request["rows"]:  # of the last checkpoint
            reporter.note("Finding each example's loss.")
            write_row_losses(loop, folder, rows["splits"], rows["steps"])
    if group.is_first:
        folder.set_status(state="finished")


def _write_result(folder: RunFolder, plan: Plan, step: int, reporter: Reporter) -> Checkpoint:
    """Returns the checkpoint that it is made from."""
    is_last = result_choice(folder) == "last"  # which has just been written, and needs no check
    kept = Checkpoint(checkpoint_path(folder, step), step) if is_last else choose(folder, "best")[0]
    reporter.note("Writing the result, and loading it as its card says.", step=step)
    with building_folder(folder.model) as target:  # it appears only once it is proved
        loading = kind_of(plan.spec).write_result(folder, plan, kept.path, target)
        write_card(folder, plan, kept, target, loading)
    remove_earlier_results(folder)
    for text in filter(None, (loading.proof, worse_than_untuned(folder, kept))):
        reporter.note(text, step=step)
    return kept


def train(folder: RunFolder, plan: Plan, group: Group, watchdog: Watchdog, say: Callable[[str], None]) -> None:
    reporter = Reporter(folder, say, group.is_first)
    if folder.evaluation_request.exists():
        return _evaluate_only(folder, plan, group, watchdog, reporter)
    url = plan.spec.checkpoint.copy_to
    if copier := Copier(folder, url, reporter.note) if url and group.is_first else None:
        watchdog.enter("trying checkpoint.copy_to")
        copier.begin()
    step, finished = train_steps(folder, plan, group, watchdog, reporter, copier)
    group.barrier()
    if not group.is_first:
        return
    watchdog.neighbours = {}
    told = f"Stopped after step {step}."
    if finished:
        watchdog.enter("writing the model", patience=None)
        gc.collect()
        group.device.release_cache()  # for the process that proves the result
        kept = _write_result(folder, plan, step, reporter)
        whose = f", from step {kept.step}," if kept.step != step else ""
        told = f"Finished {step} steps. The result{whose} is in {folder.model}"
    folder.set_status(state="finished" if finished else "stopped")
    reporter.note(told, "ended", step=step)
    if copier:
        watchdog.enter("copying", patience=None)
        copier.finish(watchdog.timeout)
