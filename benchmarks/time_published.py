"""The predicted speed against what other projects published, with each source left out of the fit in turn.

Takes a folder with `published.csv` (one measurement a row), and one with `NAME/config.json` for its models.
"""

import argparse
import csv
import json
import math
import re
import statistics
import tempfile
from collections import Counter
from dataclasses import astuple, replace
from functools import cache
from pathlib import Path

import numpy as np

from launcher.check.report import markdown
from launcher.hardware.inventory import take_inventory
from launcher.plan import search
from launcher.plan.estimate.time import CONSTANTS, RANGE, Constants, Step
from launcher.spec.compose import compose
from launcher.tasks.causal_lm.workload import language_facts

Row = dict[str, str]
MOST_ERROR = 0.15
NOT_PYTORCH = ("llmq",)
CARDS = {
    **dict.fromkeys(("A100-80GB", "A100-SXM-80GB"), "a100_80gb"),
    **{"A100-40GB": "a100_40gb", "H100-SXM-80GB": "h100_80gb", "H200-141GB": "h200", "B200-180GB": "b200"},
    **{"RTX3090-24GB": "rtx_3090", "RTX4090-24GB": "rtx_4090", "RTX5090-32GB": "rtx_5090"},
}
STRATEGIES = {
    **dict.fromkeys(("fsdp1_full_shard", "fsdp2_full_shard", "fsdp1_shard_grad_op", "fsdp2_expert_parallel"), "fsdp"),
    **{"single": "single", "ddp": "ddp", "fsdp1_no_shard": "ddp", "fsdp1_hybrid_shard": "hsdp"},
    **{"deepspeed_zero2": "zero2", "deepspeed_zero3": "zero3"},
}


@cache
def model_folder(source: Path, scratch: Path) -> Path:
    """Stock MPT has only quadratic attention, and its authors ran flash attention. GPT-2 has the same matrices."""
    config = json.loads((source / "config.json").read_bytes())
    if config["model_type"] == "mpt":
        config = {"n_embd": config["d_model"], "n_head": config["n_heads"], "n_layer": config["n_layers"]} | {
            **{"model_type": "gpt2", "vocab_size": config["vocab_size"], "n_positions": 2**16},
            "activation_function": "gelu",
        }
    (folder := scratch / source.name).mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def settings(row: Row, model: Path) -> dict[str, object]:
    """The nearest that our keys come to the row."""
    ranks, length, batch = (int(row[name]) for name in ("n_gpus", "seq_len", "micro_batch"))
    offloads = row["offload"].split()
    found = {
        "model.name": model,
        "method": row["method"],
        "strategy": STRATEGIES[row["strategy"]],
        "precision": "bf16_pure" if row["precision"] in ("pure bf16", "bf16") else "bf16",
        "offload": "all" if "parameters" in offloads else "optimizer" if "optimizer" in offloads else "none",
        "data.max_length": length,
        "train.global_batch_size": batch * ranks * int(row["accumulation"]),
        "memory.micro_batch_tokens": batch * length,
        "memory.activation_checkpointing": row["grad_checkpointing"] != "no",
        "memory.activation_offload": "activations" in offloads,
        "memory.tiled_mlp": False,
        "parallel.context": 1,
        "speed.fused": row["compiled_or_fused"] != "no",
        "hardware.gpu_model": CARDS[row["gpu"]],
        "hardware.devices_per_node": min(ranks, 8),
        "hardware.nodes": math.ceil(ranks / 8),
    }
    if network := re.search(r"(\d+) Gb/s between nodes", row["notes"]):
        found["hardware.network_gbit"] = network[1]
    if row["method"] != "full":
        found |= {"lora.r": row["lora_r"], "lora.targets": ",".join(row["lora_targets"].split())}
    if dropout := re.search(r"LoRA dropout ([\d.]*\d)", row["notes"]):
        found["lora.dropout"] = dropout[1]
    return found


def planned_step(row: Row, model: Path) -> Step:
    spec = compose([f"{key}={value}" for key, value in settings(row, model).items()])
    inventory = take_inventory(spec.hardware, to_run_here=False, elsewhere=True)
    workload = language_facts(spec, None).workload(spec, spec.precision)
    step = search.step_of(spec, inventory, search.best_fit(spec, inventory, workload))
    if row["grad_checkpointing"] == "selective":  # such runs checkpoint about half
        return replace(step, savings=replace(step.savings, checkpointed=step.savings.checkpointed // 2))
    return step


def ratio(row: Row, step: Step, constants: Constants) -> float:
    """Of the predicted time to the published one."""
    return step.seconds(constants) * float(row["tokens_per_s_per_gpu"]) * int(row["n_gpus"]) / step.total_tokens


def fit(cases: list[tuple[Row, Step]]) -> Constants:
    """A compass search on the logarithms, for the least absolute log error. It starts from round numbers."""

    def loss(logs: np.ndarray) -> float:
        constants = Constants(*np.exp(logs))
        if min(constants.products, constants.attention, constants.memory, constants.pcie) < 1:
            return math.inf  # nothing beats its peak
        return sum(math.hypot(math.log(ratio(*case, constants)), 0.05) for case in cases)

    logs = np.log(astuple(Constants(products=1.2, reuse=1000, attention=1.5, memory=1.5, launch=2e-5, pcie=2)))
    for stride in (0.4, 0.2, 0.1, 0.05, 0.02):
        moves = [sign * stride * axis for axis in np.eye(len(logs)) for sign in (1, -1)]
        while loss(best := min((logs + move for move in moves), key=loss)) < loss(logs) - 1e-4:
            logs = best
    return Constants(*map(float, np.exp(logs)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", type=Path)
    options = parser.parse_args()
    with (options.folder / "published.csv").open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["quality"] == "A" and row["stack"] not in NOT_PYTORCH]
    with tempfile.TemporaryDirectory() as scratch:
        cases = [(row, planned_step(row, model_folder(options.models / row["model"], Path(scratch)))) for row in rows]
    without = {
        stack: fit([case for case in cases if case[0]["stack"] != stack])
        for stack in Counter(row["stack"] for row in rows)
    }
    held_out = [ratio(row, step, without[row["stack"]]) for row, step in cases]
    shipped = [ratio(row, step, CONSTANTS["cuda"]) for row, step in cases]
    table = [
        (row["id"], row["tokens_per_s_per_gpu"], f"{one - 1:+.0%}", f"{other - 1:+.0%}")
        for row, one, other in zip(rows, held_out, shipped, strict=True)
    ]
    print(markdown(["row", "tokens/s a GPU", "time's error, source left out", "with the shipped constants"], table))
    medians = [statistics.median(abs(each - 1) for each in ratios) for ratios in (held_out, shipped)]
    inside = sum(1 / RANGE["cuda"] <= each <= RANGE["cuda"] for each in held_out)
    print(
        f"\n{len(rows)} rows. Median error {medians[0]:.1%} with the source left out, and {medians[1]:.1%} as shipped."
    )
    print(f"{inside} are inside the stated range. Fitted on all: {fit(cases)}")
    return int(medians[0] > MOST_ERROR)


if __name__ == "__main__":
    raise SystemExit(main())
