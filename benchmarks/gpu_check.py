"""Everything that only a GPU can show, offline and on random weights, in one report."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import speed
from benchmarks.common import LAUNCH, markdown, random_model, random_rows, read_lines, write_lines
from launcher.models.config import shipped_config
from launcher.units import GIB

ROOT = Path(__file__).parents[1]
TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 259}


def make_model(folder: Path, device: str) -> tuple[str, int]:
    """The model's description, and the tokens in an example."""
    if device == "cpu":
        random_model(folder, **TINY)
        return "a tiny Llama", 32
    large = torch.cuda.get_device_properties(0).total_memory > 70 * GIB
    name = "meta-llama/Llama-3.1-8B-Instruct" if large else "meta-llama/Llama-3.2-1B"
    shape = {
        key: value for key, value in shipped_config(name).to_diff_dict().items() if key not in ("dtype", "model_type")
    }
    with torch.device("cuda"):
        random_model(folder, dtype="bfloat16", **shape)
    torch.cuda.empty_cache()
    return f"the shape of {name}", 4096 if large else 1024


def tests(device: str) -> tuple[bool, str]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/test_gpu.py"]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"LAUNCH_TEST_DEVICE": device}, capture_output=True, text=True
    )
    return done.returncode == 0, f"```\n{done.stdout[-4000:].strip()}\n```"


def memory(cases: list[speed.Case], scratch: Path) -> tuple[bool, str]:
    rows, passed = [], True
    for index, case in enumerate(cases):
        run = scratch / f"memory-{index}"
        done = subprocess.run(
            [*LAUNCH, *case.arguments(scratch), "train.steps=3", f"output_dir={run}"], capture_output=True, text=True
        )
        if done.returncode:
            return False, f"```\n{done.stderr[-3000:]}\n```"
        first, line = json.loads((run / "memory.json").read_text())["ranks"][0], read_lines(run / "metrics.jsonl")[-1]
        error = first["predicted_bytes"] / first["measured_bytes"] - 1
        passed &= case.device == "cpu" or error > -0.10  # on a CPU the measure is resident memory, not tensors
        setting = f"{case.method} r={case.r}, {case.batch} x {case.max_length} {' '.join(case.overrides)}"
        sizes = (f"{first[key] / GIB:.2f}" for key in ("predicted_bytes", "measured_bytes"))
        rows.append((setting, *sizes, f"{error:+.1%}", f"{line['tokens'] / line['seconds']:,.0f}"))
    return passed, markdown(("setting", "predicted GiB", "measured GiB", "error", "tokens/s"), rows)


def against_trl(case: speed.Case) -> tuple[bool, str]:
    try:
        return True, markdown(speed.HEADER, list(speed.compare(case, ["launch", "TRL best"], repeats=1)))
    except (RuntimeError, AssertionError) as error:
        return False, f"```\n{error}\n```"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--report", type=Path, default=Path("gpu-check.md"))
    options, started = parser.parse_args(), time.monotonic()
    device = options.device
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; `make gpu-check DEVICE=cpu` only checks that this script works")
    os.environ["HF_HUB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        described, length = make_model(scratch / "model", device)
        common = {"model": str(scratch / "model"), "rows": 12, "batch": 2, "device": device}
        lora = speed.Case(
            data=write_lines(scratch / "long.jsonl", random_rows(12, length)), max_length=length, **common
        )
        short, recomputed = (
            write_lines(scratch / "short.jsonl", random_rows(12, length // 2)),
            ("memory.activation_checkpointing=true",),
        )
        qlora = speed.Case(data=short, method="qlora", r=8, max_length=length // 2, overrides=recomputed, **common)
        sections = {
            "Tests": tests(device),
            "Memory": memory([qlora, lora][: 1 + (device == "cuda")], scratch),
            "Against TRL": against_trl(lora),
        }
    card = (
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
        if device == "cuda"
        else "the CPU, which shows nothing about GPUs"
    )
    parts = [
        f"# GPU check\n\nOn {card}; torch {torch.__version__}; random weights with {described}; "
        f"{time.monotonic() - started:.0f} s."
    ]
    parts += [f"## {title}: {'passed' if passed else 'FAILED'}\n\n{body}" for title, (passed, body) in sections.items()]
    options.report.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    print(options.report.read_text(encoding="utf-8"))
    return int(not all(passed for passed, _ in sections.values()))


if __name__ == "__main__":
    sys.exit(main())
