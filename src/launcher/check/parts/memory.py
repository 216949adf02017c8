"""The plan's memory against what runs really take."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launcher.check.batch import PEAK_FILE, run_together
from launcher.check.bench import Bench, steps_of
from launcher.check.footprint import judge_launch, judge_peak, watching
from launcher.check.result import Failed, Result, attempt, from_error
from launcher.check.shapes import random_model, random_rows, shaped_like
from launcher.check.tiny import write_jsonl
from launcher.errors import Refusal
from launcher.run.folder import RunFolder

_ADAPTERS = ("method=lora", "method=qlora memory.activation_checkpointing=true")
_ON_CARDS = (
    "method=lora_int8",
    "method=lora objective=dpo",
    "method=full precision=fp16 kl.beta=0.1 train.optimizer=adamw_8bit",
    "method=full strategy=fsdp offload=all",
    "method=full strategy=zero2 offload=optimizer",
    "method=qlora strategy=zero3",
)


def _job(bench: Bench) -> list[str]:
    """Two passes a step, of two examples each."""
    if bench.cards:  # 310M parameters, so that all of it fits on a small card
        model = shaped_like("meta-llama/Llama-3.2-1B", bench.folder(), num_hidden_layers=4, vocab_size=32000)
        tokens = 1024
    else:
        shape: dict[str, Any] = {
            "hidden_size": 96,
            "intermediate_size": 256,
            "num_attention_heads": 6,
            "vocab_size": 1000,
        }
        model, tokens = random_model(bench.folder(), num_hidden_layers=2, **shape), 128
    data = write_jsonl(bench.folder() / "rows.jsonl", random_rows(8, tokens))
    batch = ["train.global_batch_size=4", f"memory.micro_batch_tokens={2 * tokens}"]
    return [f"model.name={model}", f"data.path={data}", "eval.size=0", *batch, *bench.hardware(1)]


def _whole_launch(bench: Bench, job: list[str]) -> Iterator[Result]:
    """From the command to the saved model."""
    run, name = bench.folder(), "method=full"
    try:
        with watching(bench.scratch) as peaks:
            bench.launch(*job, name, f"output_dir={run}")
        yield from judge_launch(name, run, peaks)
    except Failed as failure:
        yield from_error(name, failure)
    shutil.rmtree(run)


def _peak(run: Path) -> str:
    steps_of(run)
    return judge_peak(RunFolder(run).plan().ranks[0].peak_bytes, json.loads((run / PEAK_FILE).read_bytes()))


def run(bench: Bench) -> Iterator[Result]:
    job, runs = _job(bench), {}
    yield from _whole_launch(bench, job)
    for setting in (*_ADAPTERS, *(_ON_CARDS if bench.cards else ())):
        try:
            runs[setting] = bench.plan([*job, *setting.split()])
        except Refusal as refusal:
            yield Result(name=setting, outcome="skipped", detail=refusal.problem)
    run_together(list(runs.values()), measure_peaks=True)
    for setting, folder in runs.items():
        yield attempt(setting, _peak, folder)
        shutil.rmtree(folder)
