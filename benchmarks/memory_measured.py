"""The planner's peaks against those of real CPU runs, counted at the allocator. Needs a C compiler."""

import argparse
import ctypes
import gc
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.common import plan
from launcher.check.batch import TORCHRUN
from launcher.check.report import markdown
from launcher.check.shapes import random_model, random_rows
from launcher.check.tiny import write_jsonl

LOWEST, HIGHEST = -0.03, 0.10
LOWEST_OF = {"experts": -0.10, "length": -0.10}
# A model's shape, and the tokens in an example and in a micro-batch.
SIZES = {
    "weights": ({"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 8, "vocab_size": 4000}, 16, 16),
    "activations": (
        {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 8, "vocab_size": 1000},
        128,
        512,
    ),
    "length": (
        {"hidden_size": 192, "intermediate_size": 672, "num_hidden_layers": 8, "vocab_size": 300}
        | {"max_position_embeddings": 8192},
        8192,
        8192,
    ),
    "experts": (
        {"model_type": "qwen3_moe", "hidden_size": 192, "num_hidden_layers": 12, "vocab_size": 1000}
        | {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 128, "head_dim": 32},
        64,
        64,
    ),
}
_LONG = "train.global_batch_size=1 memory.micro_batch_tokens=auto eval.size=0"
_WHOLE, _SPLIT, LEAST_CUT = "strategy=single", "strategy=ddp parallel.context=2", 1.8
SETTINGS = [
    *(
        ("weights", f"method=full strategy={each}")
        for each in ("single", "ddp", "fsdp", "hsdp", "zero1", "zero2", "zero3")
    ),
    *(("weights", f"method=full precision=bf16 strategy={each}") for each in ("ddp", "fsdp", "zero2", "zero3")),
    *(("weights", f"method=lora strategy={each}") for each in ("ddp", "fsdp", "zero3")),
    *(("weights", f"method=qlora strategy={each}") for each in ("single", "fsdp")),
    ("weights", "method=lora_int8 strategy=ddp"),
    ("weights", "method=full strategy=zero2 offload=optimizer"),
    ("weights", "method=full strategy=ddp train.optimizer=adamw_8bit"),
    ("weights", "method=full strategy=single precision=bf16_pure"),
    ("weights", "method=full strategy=fsdp kl.beta=0.1"),
    *(("activations", f"method=full strategy={each}") for each in ("single", "fsdp", "zero1", "zero3")),
    *(("activations", f"method={each} strategy=ddp") for each in ("lora", "qlora", "lora_int8")),
    *(
        ("activations", f"method=lora memory.activation_checkpointing=true strategy={each}")
        for each in ("single", "fsdp", "zero2")
    ),
    ("activations", "method=lora strategy=single precision=bf16"),
    ("activations", "method=lora strategy=single lora.dora=true"),
    ("activations", "method=lora strategy=ddp objective=dpo"),
    ("activations", "method=full strategy=single memory.chunked_loss=false memory.packing=false"),
    *(("experts", f"method=qlora strategy={each}") for each in ("single", "fsdp")),
    *(("experts", f"method=qlora lora.experts=true lora.r=4 strategy={each}") for each in ("single", "zero3")),
    *(
        ("experts", f"method={method} strategy=fsdp parallel.expert={ranks}")
        for method in ("lora", "full")
        for ranks in (1, 2)
    ),
    ("activations", "method=lora strategy=single speed.fp8=true"),
    *(("length", f"{_LONG} {each}") for each in (_WHOLE, _SPLIT, "strategy=fsdp parallel.context=2 method=full")),
    ("length", f"{_LONG} {_WHOLE} memory.tiled_mlp=true"),
    ("length", f"{_LONG} {_SPLIT} memory.tiled_mlp=true memory.activation_checkpointing=true"),
    ("length", f"{_LONG} {_WHOLE} memory.activation_offload=true"),
]


def measure(paths: list[str]) -> None:
    """In a worker: train each folder and note its peak, from loading to the last checkpoint."""
    from launcher.run.folder import RunFolder
    from launcher.train.reporter import Reporter
    from launcher.train.watchdog import Watchdog
    from launcher.train.worker import join, train_steps

    rank = int(os.environ.get("RANK", 0))
    held, peak = (ctypes.c_int64.in_dll(ctypes.CDLL(None), name) for name in ("tensor_bytes", "tensor_peak"))
    for folder in map(RunFolder, map(Path, paths)):
        if rank == 0:
            folder.begin_attempt()
        watchdog = Watchdog(folder, folder.plan(), rank)
        group = join(folder.plan(), watchdog)
        gc.collect()
        peak.value = before = held.value
        train_steps(folder, folder.plan(), group, watchdog, Reporter(folder, print, group.is_first))
        of_ranks = group.gather(peak.value - before)
        watchdog.record_end("done")
        if rank == 0:
            (folder.path / "peak.json").write_text(json.dumps(max(of_ranks)))


def compare(settings: list[tuple[str, str]], scratch: Path) -> list[tuple[str, str, int, int]]:
    """Each setting with its predicted and measured peak."""
    for name in {name for name, _ in settings}:
        shape, length, _ = SIZES[name]
        random_model(scratch / name, num_attention_heads=6, num_key_value_heads=2, **shape)
        write_jsonl(scratch / f"{name}.jsonl", random_rows(64, length))
    plans = {}
    for index, (name, setting) in enumerate(settings):
        _, length, tokens = SIZES[name]
        ranks = 1 if "single" in setting else 4 if "hsdp" in setting else 2
        plans[scratch / f"run-{index}"] = plan(
            *(
                f"model.name={scratch / name}",
                f"data.path={scratch / name}.jsonl",
                f"data.max_length={length}",
                "eval.size=2",
            ),
            *("hardware=cpu", f"hardware.devices_per_node={ranks}", f"hardware.cache_dir={scratch}", "train.steps=1"),
            *(f"train.global_batch_size={2 * ranks * tokens // length}", f"memory.micro_batch_tokens={tokens}"),
            *(*setting.split(), "--out", scratch / f"run-{index}"),
        )
    pairs = zip(settings, plans.values(), peaks(plans, scratch), strict=True)
    return [(name, setting, each["ranks"][0]["peak_bytes"], peak) for (name, setting), each, peak in pairs]


def peaks(plans: dict[Path, dict[str, Any]], scratch: Path) -> list[int]:
    """It trains each planned folder."""
    counter = scratch / "tensor_bytes.so"
    subprocess.run(
        ["cc", "-O2", "-shared", "-fPIC", "-o", counter, Path(__file__).with_name("tensor_bytes.c")], check=True
    )
    environment = os.environ | {"LD_PRELOAD": str(counter)}
    for ranks in sorted({each["world_size"] for each in plans.values()}):
        folders = [str(folder) for folder, each in plans.items() if each["world_size"] == ranks]
        folders.sort(key=lambda folder: plans[Path(folder)]["strategy"])  # ZeRO-3 last: it replaces torch's `linear`
        command = [*TORCHRUN, f"--nproc-per-node={ranks}", "-m", __spec__.name, "--measure", *folders]
        done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=Path(__file__).parents[1])
        if done.returncode:
            sys.exit(done.stderr)
    return [json.loads((folder / "peak.json").read_text()) for folder in plans]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the settings that contain this")
    parser.add_argument("--measure", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(options.measure)
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        results = compare([each for each in SETTINGS if options.only in " ".join(each)], Path(scratch))
    errors = [predicted / measured - 1 for _, _, predicted, measured in results]
    rows = [
        (name, f"`{setting.removeprefix(_LONG).strip()}`", f"{a / 2**20:.1f}", f"{b / 2**20:.1f}", f"{a / b - 1:+.1%}")
        for name, setting, a, b in results
    ]
    print(markdown(["dominated by", "setting", "predicted MiB", "measured MiB", "error"], rows))
    print(f"\n{len(errors)} settings; errors from {min(errors):+.1%} to {max(errors):+.1%}.")
    found = {setting: measured for _, setting, _, measured in results}
    if {whole := f"{_LONG} {_WHOLE}", split := f"{_LONG} {_SPLIT}"} <= found.keys():
        print(f"Context 2 divides a rank's peak, weights included, by {found[whole] / found[split]:.2f}.")
        if found[whole] / found[split] < LEAST_CUT:
            return 1
    floors = [LOWEST_OF.get(name, LOWEST) for name, *_ in results]
    return int(not all(floor <= error <= HIGHEST for floor, error in zip(floors, errors, strict=True)))


if __name__ == "__main__":
    sys.exit(main())
