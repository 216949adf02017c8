"""One recipe, one result: each way of training against plain PyTorch, over NCCL where there are two cards."""

import importlib.util
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from launcher.check import reference
from launcher.check.batch import run_together
from launcher.check.bench import EXACT, ROUNDED, Bench, losses, steps_of
from launcher.check.result import Failed, Result, attempt, require, within
from launcher.plan.layout import fsdp_shards_bytes
from launcher.run.folder import RunFolder

_INT8 = 0.1  # it rounds the frozen weights too


@dataclass(frozen=True)
class Case:
    """One way of training, and how near its losses must come to plain PyTorch's."""

    setting: str
    tolerance: float
    like: str | None = None
    """The setting to compare with, where plain PyTorch has no equal."""
    steps: int = reference.STEPS


def _groups(bench: Bench, ranks: int) -> Iterator[list[Case]]:
    plain, half = f"strategy={'ddp' if ranks > 1 else 'single'}", f"precision={bench.half}"
    fsdp = "strategy=fsdp" if ranks > 1 else "strategy=fsdp offload=all"
    sharded = list(
        dict.fromkeys([fsdp, "strategy=fsdp offload=all", "strategy=zero2 offload=optimizer", "strategy=zero3"])
    )
    yield [
        *(Case(f"method=full precision=fp32 {layout}", EXACT) for layout in (plain, *sharded)),
        *(Case(f"method=full {half} {layout}", ROUNDED) for layout in (plain, *sharded)),
        *([Case(f"method=full precision=fp16 {plain}", ROUNDED)] if bench.half != "fp16" else []),
        Case(f"method=full precision=fp32 train.optimizer=adamw_8bit {plain}", ROUNDED),
        Case(f"method=lora precision=fp32 memory.activation_checkpointing=true {plain}", EXACT),
    ]
    qlora = f"method=qlora precision=fp32 {plain}"
    cases = [Case(f"method=lora_int8 {half} {plain}", _INT8)]
    cases += [Case(f"method=qlora precision=fp32 {layout}", EXACT, qlora) for layout in (fsdp, *sharded[-2:])]
    # Gathering in 16 bits must not touch the packed bytes. Before torch 2.13, FSDP would, and is refused.
    for layout in ["strategy=zero3", *[fsdp] * fsdp_shards_bytes()]:
        cases += [
            Case(f"method={each} {half} {layout}", EXACT, f"method={each} {half} {plain}", 1)
            for each in ("qlora", "lora_int8")
        ]
    yield cases
    if bench.cards and importlib.util.find_spec("liger_kernel"):  # on workers of its own, since it patches transformers
        yield [Case(f"method=lora {half} speed.liger=true {plain}", ROUNDED)]


def _expected(bench: Bench, setting: str) -> list[float]:
    return losses(reference.fine_tune(bench.tiny_model, bench.rows, None if "method=full" in setting else {})[1])


def _judge(bench: Bench, case: Case, runs: dict[str, Path]) -> str:
    folder, steps = RunFolder(runs[case.setting]), steps_of(runs[case.setting])
    require(len(steps) == reference.STEPS, f"{len(steps)} of {reference.STEPS} steps ran")
    devices = [entry["device"] for entry in json.loads(folder.placement_file.read_bytes())]
    require(all(device.startswith(bench.device) for device in devices), f"it ran on {', '.join(devices)}")
    if "flash kernel failed" in (events := folder.events_file.read_text()):
        raise Failed("the flash kernel failed its check", events)
    found = losses(steps)[: case.steps]
    expected = losses(steps_of(runs[case.like])) if case.like else _expected(bench, case.setting)
    return within(
        found,
        expected[: len(found)],
        case.tolerance,
        f"losses against {'the unsharded run' if case.like else 'plain PyTorch'}",
    )


def run(bench: Bench) -> Iterator[Result]:
    ranks = min(bench.devices, 2)
    common = [*bench.tiny_job, *bench.hardware(ranks)]
    # One run begins under ZeRO-3 with the first group, and ends under FSDP with the second.
    moving = [*common, "method=full", "precision=fp32", f"train.decay_steps={reference.STEPS}"]
    legs, moved = [["strategy=zero3", "train.steps=3"], ["strategy=fsdp", "offload=all"]], bench.folder()
    for cases in _groups(bench, ranks):
        settings = dict.fromkeys(setting for case in cases for setting in (case.setting, case.like) if setting)
        runs = {setting: bench.plan([*common, *setting.split()]) for setting in settings}
        leg = [bench.plan([*moving, *legs.pop(0)], moved)] if legs else []
        run_together([*runs.values(), *leg])
        for case in cases:
            yield attempt(case.setting, _judge, bench, case, runs)

    def judge_move() -> str:
        found = losses(steps_of(moved))
        require("Going on from step 3" in RunFolder(moved).events_file.read_text(), "it began again from step 1")
        return within(found, _expected(bench, "method=full"), EXACT, "losses against plain PyTorch")

    yield attempt("saved under zero3, resumed under fsdp", judge_move)
