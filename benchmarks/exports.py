"""An export's peak RAM and time at several depths, and how much of that time is the proof.

Each model is trained for one step with LoRA and exported by the real command. The peak is the most resident memory,
mapped files included, that the command and its children held together.
"""

import argparse
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from launcher.check import tiny
from launcher.check.batch import LAUNCH
from launcher.units import size

SHAPE = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 4, "initializer_range": 0.02}
# About 90 MiB a layer in bf16, for both.
KINDS = {"llama": {"intermediate_size": 5632}, "mixtral": {"intermediate_size": 1408}}
MOST_GROWTH = 0.1


def measured(*arguments: object) -> tuple[int, float]:
    """Peak bytes and seconds."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen([*LAUNCH, *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
        time.sleep(0.02)
    if process.returncode:
        raise SystemExit(f"launch {arguments[0]} ended with code {process.returncode}")
    return peak, time.perf_counter() - started


def measure(kind: str, layers: int, folder: Path) -> tuple[int, int, float, float]:
    """The model's bytes, the export's peak, and its seconds with the proof and without."""
    base = tiny.save_model(
        folder / "base", kind, dtype=torch.bfloat16, num_hidden_layers=layers, **SHAPE, **KINDS[kind]
    )
    data = tiny.write_jsonl(folder / "rows.jsonl", [{"prompt": "red tea " * 3, "response": "of seven " * 3}])
    job = [f"model.name={base}", f"data.path={data}", f"hardware.cache_dir={folder / 'cache'}", "hardware=cpu"]
    measured(*job, "train.steps=1", "eval.size=0", "memory.must_fit=false", f"output_dir={folder / 'run'}")
    export = ["export", folder / "run", "--dtype", "bf16", "--out", folder / "merged"]
    peak, seconds = measured(*export)
    weights = sum(file.stat().st_size for file in (folder / "merged").glob("*.safetensors"))
    shutil.rmtree(folder / "merged")
    return weights, peak, seconds, measured(*export, "--unproved")[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[14, 32], help="the first should fill a shard")
    parser.add_argument("--kinds", nargs="+", choices=list(KINDS), default=list(KINDS))
    options, grows = parser.parse_args(), False
    print("| model | layers | weights | peak RAM | seconds | of those, the proof |\n" + "| --- " * 6 + "|")
    for kind in options.kinds:
        peaks = []
        for layers in options.layers:
            with tempfile.TemporaryDirectory() as folder:
                weights, peak, seconds, unproved = measure(kind, layers, Path(folder))
            print(
                f"| {kind} | {layers} | {size(weights)} | {size(peak)} | {seconds:.0f} | {seconds - unproved:.0f} |",
                flush=True,
            )
            peaks.append(peak)
        grows |= peaks[-1] > (1 + MOST_GROWTH) * peaks[0]
    return int(grows)


if __name__ == "__main__":
    raise SystemExit(main())
