"""The proof that a folder holds the model that was trained: stock libraries load it, and it gives the same outputs.

They run in a process of their own and on the CPU, so nothing that training patched or placed can take part.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from launcher.plan.environment import LAUNCHER_VARIABLES
from launcher.plan.schema import Plan
from launcher.results.outputs import Outputs
from launcher.run.lifetime import die_with_parent

SIGNIFICANT_BITS = {"fp32": 20, "fp16": 11, "bf16": 8, "bf16_pure": 8}
"""Of each precision's arithmetic. Long sums in another order cost fp32 a few of its 24."""
_INT8_BITS = 6  # it rounds a row of activations by the row's largest value
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
    "HF_HUB_OFFLINE": "1",  # all files are at hand by now
    "HF_DEACTIVATE_ASYNC_LOAD": "1",  # or threads would read and convert the whole model ahead
    "MALLOC_MMAP_THRESHOLD_": str(2**22),  # or glibc would keep each converted weight's memory once it is freed
}


def significant_bits(plan: Plan) -> int:
    """Of the coarsest arithmetic in a run's forward pass."""
    bits = SIGNIFICANT_BITS[plan.precision]
    if plan.spec.method == "lora_int8":
        return _INT8_BITS
    if plan.device_type == "cuda" and plan.spec.method == "qlora":  # a card and a CPU round NF4's scales differently
        return SIGNIFICANT_BITS["bf16"]
    return min(bits, SIGNIFICANT_BITS["fp16"]) if plan.device_type == "cuda" and plan.spec.speed.tf32 else bits


class Trial(BaseModel):
    """What `results.stock` is to run."""

    code: str = ""
    """It sets `model`, and `tokenizer` too if that is to be checked."""
    folder: Path
    """Where the code runs."""
    outputs: Outputs | None
    """Without them, the model only has to load."""
    bits: int = SIGNIFICANT_BITS["fp32"]
    """Those of the weights as they were written."""
    tokenizer: dict[str, Any] | None = None
    """How it is to behave."""
    stop_token: int | None = None
    ram_bytes: int = 0
    """Weights that the libraries convert as they load may take this much. The rest goes to disk."""
    rows: int | None = None
    """For a starting point: the size that the run grows its embeddings to."""
    new_head: list[list[float]] | None = None
    """For a starting point: the score head that the run adds."""


class Verdict(BaseModel):
    """What the proof found. With no `fault`, the result is handed over."""

    fault: str | None = None
    loads: bool = True
    """False if the code itself raised."""
    gap: float | None = None
    """The mean absolute difference of the outputs."""
    code: str = ""


def run_trial(trial: Trial, scratch: Path) -> Verdict:
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    environment = {name: value for name, value in os.environ.items() if not LAUNCHER_VARIABLES.fullmatch(name)}
    try:
        (scratch / "trial.json").write_text(trial.model_dump_json(), encoding="utf-8")
        done = subprocess.run(
            [sys.executable, "-m", "launcher.results.stock", str(scratch)],
            env=environment | _ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            preexec_fn=die_with_parent,
            start_new_session=True,  # a request to stop is for training, which has ended
        )
        if (answer := scratch / "verdict.json").is_file():
            return Verdict.model_validate_json(answer.read_bytes())
        last_words = done.stderr.strip().splitlines()[-1:]
        return Verdict(
            fault=f"the process that loads it ends with code {done.returncode}. {''.join(last_words)}".strip()
        )
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def prove(trial: Trial, alternatives: Iterable[str], scratch: Path) -> Verdict:
    """The verdict on the first code that passes, or else on the last."""
    for code in dict.fromkeys(alternatives):
        verdict = run_trial(trial.model_copy(update={"code": code}), scratch.absolute()).model_copy(
            update={"code": code}
        )
        if not verdict.fault:
            break
    return verdict
