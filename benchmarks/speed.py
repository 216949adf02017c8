"""launch against TRL, in turn, on the same model, examples and order. The losses must agree."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, pairwise, product
from pathlib import Path
from typing import Any

from benchmarks import work
from benchmarks.common import read_lines
from launcher.check.batch import LAUNCH, TORCHRUN
from launcher.check.report import markdown
from launcher.check.shapes import random_model, random_rows
from launcher.check.tiny import write_jsonl
from launcher.plan.environment import ALLOCATOR_SETTINGS
from launcher.units import GIB

LR, LOSS_TOLERANCE = 1e-4, 0.02
CONTENDERS = ("launch", "TRL defaults", "TRL best", "TRL best, our allocator")
LONG_TOKENS = 2048
LARGE_VOCABULARY = {  # SmolLM2-135M's shape otherwise
    "vocab_size": 128_000,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class Case:
    model: str
    data: Path
    method: str = "lora"
    ranks: int = 1
    rows: int = 64
    batch: int = 8
    r: int = 16
    max_length: int = 1024
    device: str = "cpu"
    overrides: tuple[str, ...] = ()

    def arguments(self, scratch: Path) -> list[str]:
        return [
            *(
                f"model.name={self.model}",
                f"data.path={self.data}",
                f"data.limit={self.rows}",
                f"data.max_length={self.max_length}",
            ),
            *(
                f"method={self.method}",
                f"lora.r={self.r}",
                f"lora.alpha={2 * self.r}",
                f"train.global_batch_size={self.batch}",
            ),
            *(
                f"train.lr={LR}",
                "train.schedule=constant",
                "train.shuffle=false",
                "eval.size=0",
                f"hardware.cache_dir={scratch}",
            ),
            *(f"hardware.device_type={self.device}", f"hardware.devices_per_node={self.ranks}", *self.overrides),
        ]

    def trl_settings(self, contender: str) -> dict[str, Any]:
        """TRL's best has no checkpointing. On a CPU it takes one example at a time, and so no padding."""
        share = self.batch // self.ranks
        if contender == "TRL defaults":
            return {"per_device_train_batch_size": share}
        micro = 1 if self.device == "cpu" else share
        return {
            "per_device_train_batch_size": micro,
            "gradient_accumulation_steps": share // micro,
            "gradient_checkpointing": False,
        }


@dataclass(frozen=True)
class Measured:
    losses: list[float]
    rate: float
    """Real tokens a second, after the first step."""
    peak: int
    """On a CPU, the largest process's resident memory. On a GPU, its tensors."""
    first_step: float
    """Seconds from the command to the end of step 1."""
    outside_steps: float = 0.0
    predicted_rate: float = 0.0


def timed(command: list[str], log: Path, **environment: str) -> tuple[float, int]:
    with log.open("w") as output:
        started, process = (
            time.time(),
            subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | environment),
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(log.read_text()[-3000:])
    return started, usage.ru_maxrss * 1024


def run_launch(case: Case, out: Path, tokens: list[int]) -> Measured:
    started, resident = timed([*LAUNCH, *case.arguments(out.parent), f"output_dir={out}"], out.with_suffix(".log"))
    lines = read_lines(out / "metrics.jsonl")
    assert [line["tokens"] for line in lines] == tokens, "the two would not train on the same steps"
    seconds = lines[-1]["time"] - lines[0]["time"]
    peak = (
        json.loads((out / "memory.json").read_text())["ranks"][0]["measured_bytes"]
        if case.device == "cuda"
        else resident
    )
    predicted = json.loads((out / "plan.json").read_text())["tokens_per_second"]
    outside = 1 - sum(line["compute_seconds"] for line in lines[1:]) / seconds
    return Measured(
        [line["loss"] for line in lines],
        sum(tokens[1:]) / seconds,
        peak,
        lines[0]["time"] - started,
        outside,
        predicted,
    )


def run_trl(case: Case, contender: str, out: Path, tokens: list[int]) -> Measured:
    job = {"model": case.model, "method": case.method, "r": case.r, "lr": LR, "device": case.device, "out": str(out)}
    job |= {"tokens": str(out.parent / "tokens.jsonl"), "settings": case.trl_settings(contender)}
    job["precision"] = "bf16" if case.device == "cuda" else "fp32"
    starter = [*TORCHRUN, f"--nproc-per-node={case.ranks}"] if case.ranks > 1 else [sys.executable]
    environment = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // case.ranks))}
    environment |= ALLOCATOR_SETTINGS[case.device] if "allocator" in contender else {}
    started, resident = timed(
        [*starter, "-m", "launcher.check.trl_run", json.dumps(job)], out.with_suffix(".log"), **environment
    )
    result = json.loads((out / "result.json").read_text())
    ended = [step["ended"] for step in result["steps"]]
    losses = [step["loss"] for step in result["steps"]]
    return Measured(
        losses, sum(tokens[1:]) / (ended[-1] - ended[0]), result["gpu_peak"] or resident, ended[0] - started
    )


def compare(case: Case, contenders: list[str], repeats: int) -> Iterator[tuple[object, ...]]:
    """A row for each contender: medians, and launch's ratio to it."""
    runs: dict[str, list[Measured]] = {contender: [] for contender in contenders}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        with (scratch / "tokens.jsonl").open("w") as file:
            subprocess.run([*LAUNCH, "data", *case.arguments(scratch / "own"), "--json"], stdout=file, check=True)
        sequences = work.as_sequences(read_lines(scratch / "tokens.jsonl"))
        lengths = [len(each.ids) for each in sequences]
        tokens = [sum(lengths[start:end]) for start, end in pairwise(range(0, len(lengths) + case.batch, case.batch))]
        for index, (_, contender) in enumerate(product(range(repeats), contenders)):
            out = scratch / f"run-{index}"
            runs[contender].append(
                run_launch(case, out, tokens) if contender == "launch" else run_trl(case, contender, out, tokens)
            )
    ours, our_rate = runs["launch"][0], statistics.median(each.rate for each in runs["launch"])
    remark = f"{ours.outside_steps:.1%} outside the passes and optimizer"
    errors = ", ".join(f"{each.rate / each.predicted_rate - 1:+.0%}" for each in runs["launch"])
    remark += f"; predicted time off by {errors}"
    if (case.device, case.method, case.ranks) == ("cpu", "lora", 1):
        flops, _ = work.one_step(case.model, sequences[: case.batch], fast=True)
        ceiling = work.ceiling(flops / tokens[0])
        remark += f"; {our_rate / ceiling:.0%} of the ceiling of {ceiling:.0f}"
    for contender, measured in runs.items():
        gap = max(abs(a / b - 1) for a, b in zip(ours.losses, measured[0].losses, strict=True))
        assert gap < LOSS_TOLERANCE, f"{contender} has the losses {measured[0].losses}, and launch {ours.losses}"
        rate, peak, first = (
            statistics.median(getattr(each, name) for each in measured) for name in ("rate", "peak", "first_step")
        )
        other = remark if contender == "launch" else f"losses within {gap:.0e}"
        name = f"{case.data.stem}, {case.method}, {case.ranks} rank{'s' * (case.ranks > 1)}"
        yield name, contender, f"{rate:,.0f}", f"{our_rate / rate:.2f}", f"{peak / GIB:.1f}", f"{first:.0f}", other


HEADER = ("case", "contender", "tokens/s", "launch's ratio", "peak GiB", "seconds to step 1", "")


def conversations(trees: Path) -> Iterator[dict[str, Any]]:
    """From OpenAssistant's message trees: each tree's first path from root to leaf."""
    for tree in read_lines(trees):
        node, messages = tree["prompt"], []
        while node:
            messages.append({"role": node["role"], "content": node["text"]})
            node = next(iter(node.get("replies") or []), None)
        if len(messages) > 1:
            yield {"messages": messages}


def data_cases(options: argparse.Namespace, scratch: Path) -> Iterator[Case]:
    if options.pairs:
        yield Case(options.model, options.pairs.absolute(), rows=options.rows)
    if options.trees:
        chats = write_jsonl(scratch / "chat.jsonl", islice(conversations(options.trees), options.rows))
        yield Case(options.model, chats, rows=options.rows, overrides=("model.chat_template=plain",))
    if options.long:
        model, batch = random_model(scratch / "model", **LARGE_VOCABULARY), max(options.ranks)
        rows = write_jsonl(scratch / "long.jsonl", random_rows(3 * batch, LONG_TOKENS))
        yield Case(str(model), rows, rows=3 * batch, batch=batch, max_length=LONG_TOKENS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=Path, help="a file of prompts and responses, such as GSM8K")
    parser.add_argument("--trees", type=Path, help="a file of OpenAssistant message trees")
    parser.add_argument("--long", action="store_true", help="random weights, 2,048 tokens and 128,000 words")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--methods", nargs="+", default=["lora", "qlora", "full"])
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2])
    parser.add_argument(
        "--contenders",
        nargs="+",
        type=int,
        default=[1, 2, 3],
        help="1: TRL's defaults, 2: its best, 3: with our allocator",
    )
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if not (options.pairs or options.trees or options.long):
        parser.error("give at least one of --pairs, --trees and --long")
    with tempfile.TemporaryDirectory() as scratch:
        print(markdown(HEADER, []), flush=True)
        for base, method, ranks in product(data_cases(options, Path(scratch)), options.methods, options.ranks):
            case = replace(base, method=method, ranks=ranks, device=options.device)
            rows = compare(case, ["launch", *(CONTENDERS[index] for index in options.contenders)], options.repeats)
            print(markdown(HEADER, rows).split("\n", 2)[2], flush=True)


if __name__ == "__main__":
    main()
