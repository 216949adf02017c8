"""The speed of a mixture of experts: quantised, offloaded and spread over ranks. Each must follow the plain run."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from launcher.check import tiny
from launcher.check.batch import run_together
from launcher.check.bench import Bench, losses, steps_of
from launcher.check.result import Result, attempt, require, within
from launcher.check.shapes import random_model, random_rows, shaped_like
from launcher.models.loading.place import DTYPES
from launcher.models.stored_formats import KEPT
from launcher.run.folder import RunFolder

_STEPS, _BATCH, _LOSS_SHARE = 4, 4, 0.02
_PLAIN = "strategy=single"
_ALONE = (_PLAIN, "strategy=single method=qlora", "strategy=fsdp offload=all")
_SHARED = ("strategy=fsdp parallel.expert=1", "strategy=fsdp parallel.expert=2")


def _model(bench: Bench) -> tuple[Path, int]:
    if bench.cards:
        return shaped_like("Qwen/Qwen3-30B-A3B", bench.folder(), num_hidden_layers=2, vocab_size=512), 2048
    shape: dict[str, Any] = {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "initializer_range": 0.02,
    }
    return random_model(bench.folder(), "qwen3_moe", **tiny.SHAPE | shape), 32


def _judge(run: Path, plain: Path) -> str:
    steps = steps_of(run)
    require("would not pin" not in RunFolder(run).events_file.read_text(), "the driver would not pin the weights")
    rate = sum(step["tokens"] for step in steps[1:]) / (steps[-1]["time"] - steps[0]["time"])
    ratios = [own / other for own, other in zip(losses(steps), losses(steps_of(plain)), strict=False)]
    told = f"{rate:,.0f} tokens/s, and {RunFolder(run).plan().tokens_per_second or 0:,.0f} predicted"
    return (
        told if run == plain else f"{told}; {within(ratios, [1.0] * len(ratios), _LOSS_SHARE, 'ratio of the losses')}"
    )


def _as_stored(bench: Bench, name: str) -> str:
    """Both formats have these numbers."""
    torch.manual_seed(0)
    numbers, scales = torch.tensor([0, 0.5, -1, 1.5, -2, 3, -4, 6]), 2.0 ** torch.randint(-9, -2, (96, 4))
    scales = scales.repeat_interleave(32, dim=1)
    weight = (numbers[torch.randint(8, scales.shape)] * scales).to(bench.device, DTYPES[bench.half])
    wrong = int((KEPT[name](weight, None, scales=scales).rows(16, 80) != weight[16:80]).sum())
    return require(not wrong, f"{wrong} weights differ from the stored ones")


def run(bench: Bench) -> Iterator[Result]:
    for name in KEPT:
        yield attempt(f"weights that are held in {name}", _as_stored, bench, name)
    model, tokens = _model(bench)
    data = tiny.write_jsonl(bench.folder() / "rows.jsonl", random_rows(_STEPS * _BATCH, tokens))
    job = [f"model.name={model}", f"data.path={data}", f"data.max_length={tokens}", "eval.size=0"]
    job += ["lora.experts=true", f"train.global_batch_size={_BATCH}"]
    ranks = dict.fromkeys(_ALONE, 1) | dict.fromkeys(_SHARED if bench.devices > 1 else (), 2)
    runs = {setting: bench.plan([*job, *bench.hardware(count), *setting.split()]) for setting, count in ranks.items()}
    run_together(list(runs.values()))
    for setting, folder in runs.items():
        yield attempt(f"two blocks of experts, {setting}", _judge, folder, runs[_PLAIN])
    shutil.rmtree(model)
