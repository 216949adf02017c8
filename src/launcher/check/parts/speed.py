"""Tokens a second on the largest model that suits the card. Speed is reported; losses and memory are judged."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from launcher.check import mixtures
from launcher.check.bench import Bench, losses, steps_of
from launcher.check.footprint import judge_launch, watching
from launcher.check.result import Failed, Result, Skipped, attempt, from_error, within
from launcher.check.shapes import random_model, random_rows, shaped_like
from launcher.check.tiny import SHAPE, write_jsonl
from launcher.plan.fp8 import FIRST_CAPABILITY
from launcher.run.folder import RunFolder
from launcher.run.lifetime import die_with_parent
from launcher.tasks.inputs import find_corpus
from launcher.units import GIB, size

_STEPS, _BATCH, _LR = 6, 2, 1e-4
_LOSS_SHARE = 0.02
_H100_TARGETS = {("lora", 4096, False): 15_000, ("lora", 4096, True): 20_000, ("qlora", 2048, False): 12_000}
_MOST_DISK = 20 * GIB
# The free memory that a card needs, the shape, and the tokens in an example.
_SIZES = (
    (76 * GIB, "meta-llama/Llama-3.1-8B-Instruct", 4096),
    (20 * GIB, "meta-llama/Llama-3.2-1B", 1024),
    (0, "HuggingFaceTB/SmolLM2-135M", 512),
)


@dataclass(frozen=True)
class Case:
    """One timed run, and the same job in TRL."""

    bench: Bench
    model: Path
    run: Path
    method: str
    r: int
    tokens: int
    fp8: bool = False

    def _rate(self, steps: list[dict[str, Any]], ended: str) -> float:
        """After the first step, by the wall clock."""
        return float(_BATCH * self.tokens * (len(steps) - 1) / (steps[-1][ended] - steps[0][ended]))

    def _speed(self, started: float) -> str:
        folder, rate = RunFolder(self.run), self._rate(steps_of(self.run), "time")
        plan = folder.plan()
        told = f"{rate:,.0f} tokens/s, and {plan.tokens_per_second or 0:,.0f} predicted"
        if target := "H100 80GB" in plan.ranks[0].device and _H100_TARGETS.get((self.method, self.tokens, self.fp8)):
            told += f"; the target of {target:,} is {'met' if rate > target else 'missed'}"
        told += f"; step 1 ends after {steps_of(self.run)[0]['time'] - started:.0f} s"
        kernels = re.findall(r"(?:[\w ]+ is left out|Attention runs on)[^\"]*", folder.events_file.read_text())
        return ". ".join([told, *kernels])

    def launch(self, described: str) -> Iterator[Result]:
        data = write_jsonl(self.bench.folder() / "rows.jsonl", random_rows(_STEPS * _BATCH, self.tokens))
        job = [f"model.name={self.model}", f"data.path={data}", f"data.max_length={self.tokens}", "eval.size=0"]
        job += [f"method={self.method}", f"lora.r={self.r}", f"lora.alpha={2 * self.r}"]
        job += [
            f"train.global_batch_size={_BATCH}",
            f"train.lr={_LR}",
            "train.schedule=constant",
            "train.shuffle=false",
        ]
        job, started = [*job, f"speed.fp8={self.fp8}"], time.time()
        try:
            with watching(self.bench.scratch) as peaks:
                self.bench.launch(*job, *self.bench.hardware(1), f"output_dir={self.run}")
        except Failed as failure:
            yield from_error(described, failure)
            return
        yield Result(name=described, outcome="passed", detail=self._speed(started))
        yield from judge_launch(described.partition(" ")[0], self.run, peaks)

    def follows(self, other: "Case") -> str:
        ratios = [own / each for own, each in zip(losses(steps_of(self.run)), losses(steps_of(other.run)), strict=True)]
        return within(ratios, [1.0] * _STEPS, _LOSS_SHARE, "ratio of the losses")

    def trl(self) -> str:
        """On the same tokens, with no gradient checkpointing, which is its fastest, in the largest passes that fit."""
        if importlib.util.find_spec("trl") is None:
            raise Skipped("TRL is not installed: pip install trl")
        plan, ours, out = RunFolder(self.run).plan(), steps_of(self.run), self.bench.folder()
        rows = [
            {"input_ids": each.ids.tolist(), "labels": each.labels().tolist()}
            for example in find_corpus(plan).train
            for each in example.sequences
        ]
        job: dict[str, Any] = {"model": str(self.model), "method": self.method, "r": self.r, "lr": _LR, "out": str(out)}
        job |= {"device": self.bench.device, "precision": plan.precision}
        job["tokens"] = str(write_jsonl(out / "tokens.jsonl", rows))
        has_liger = bool(self.bench.cards and importlib.util.find_spec("liger_kernel"))
        for at_once in (_BATCH, 1):
            passes = {"per_device_train_batch_size": at_once, "gradient_accumulation_steps": _BATCH // at_once}
            job["settings"] = {**passes, "gradient_checkpointing": False, "use_liger_kernel": has_liger}
            done = subprocess.run(
                [sys.executable, "-m", "launcher.check.trl_run", json.dumps(job)],
                env=os.environ | plan.environment,  # one card, and our allocator settings
                capture_output=True,
                text=True,
                preexec_fn=die_with_parent,
            )
            if "OutOfMemoryError" not in done.stderr:
                break
        else:
            raise Skipped("TRL runs out of memory in this setting")
        if done.returncode:
            raise Failed(f"TRL ended with code {done.returncode}", done.stderr)
        theirs, found = json.loads((out / "result.json").read_bytes()), losses(ours)
        ratios = [own / other["loss"] for own, other in zip(found, theirs["steps"], strict=False)]
        rate, peak = self._rate(theirs["steps"], "ended"), theirs["gpu_peak"]
        return "; ".join(
            [
                f"{rate:,.0f} tokens/s in passes of {at_once}, {'with' if has_liger else 'without'} Liger",
                f"launch has {self._rate(ours, 'time') / rate:.2f} times that",
                *([f"tensors {size(peak)}"] if peak else []),
                within(ratios, [1.0] * len(found), _LOSS_SHARE, "ratio of the losses"),
            ]
        )


def _model(bench: Bench) -> tuple[Path, str, int]:
    if not bench.cards:
        return random_model(bench.folder(), **SHAPE), "a tiny Llama", 32
    if (disk := shutil.disk_usage(bench.scratch).free) < _MOST_DISK:
        raise Skipped(f"it needs {size(_MOST_DISK)} of disk, and the temporary folder has {size(disk)}. Set TMPDIR.")
    name, tokens = next((name, tokens) for least, name, tokens in _SIZES if bench.cards[0].free_bytes >= least)
    return shaped_like(name, bench.folder()), f"the shape of {name.partition('/')[2]}", tokens


def run(bench: Bench) -> Iterator[Result]:
    model, described, tokens = _model(bench)
    lora = Case(bench, model, bench.folder(), "lora", 16, tokens)
    yield from lora.launch(f"LoRA r=16, {_BATCH} x {tokens:,} tokens, {described}")
    if all(card.capability >= FIRST_CAPABILITY for card in bench.cards):
        in_fp8 = replace(lora, run=bench.folder(), fp8=True)
        yield from in_fp8.launch("FP8 for the same LoRA")
        yield attempt("FP8 against the plain run", in_fp8.follows, lora)
    if bench.cards:
        qlora = Case(bench, model, bench.folder(), "qlora", 8, tokens // 2)
        yield from qlora.launch(f"QLoRA r=8, {_BATCH} x {tokens // 2:,} tokens")
    if RunFolder(lora.run).last_step() == _STEPS:
        yield attempt("the same LoRA in TRL", lora.trl)
    shutil.rmtree(model)
    yield from mixtures.run(bench)
