"""What does not depend on the device: padding, FLOPs, tensor bytes, balance, collectives and host syncs."""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.common import plan
from launcher.check.batch import LAUNCH, TORCHRUN
from launcher.check.report import markdown
from launcher.check.shapes import random_model, random_rows
from launcher.check.tiny import write_jsonl
from launcher.data.batch import collate
from launcher.data.examples import Tokens
from launcher.data.micro_batches import MicroBatcher
from launcher.plan.estimate.allocations import AllocationCounter
from launcher.plan.skeleton import make_fake
from launcher.tasks.causal_lm.model import LanguageModel
from launcher.units import GIB

BATCH = 8


def one_step(name: str, sequences: list[Tokens], fast: bool) -> tuple[int, int]:
    """FLOPs of the matrix products, and peak activation bytes, of one LoRA pass on fake tensors."""
    batch = collate(sequences, packed=fast)
    with torch.device("meta"):
        stock = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=torch.float32)
        model = LanguageModel(
            get_peft_model(stock, LoraConfig(r=16, target_modules="all-linear")).base_model.model, None, fast, fast
        )
    with FakeTensorMode(allow_non_fake_inputs=True):
        make_fake(model)
        with FlopCounterMode(display=False) as flops, AllocationCounter(list(model.parameters())) as counter:
            model.next_token_loss(batch, 0)["loss"].backward()
    return flops.get_total_flops(), counter.peak


def as_sequences(rows: Iterable[dict[str, Any]]) -> list[Tokens]:
    """From the rows of `launch data --json`."""
    return [Tokens(np.array(row["input_ids"], np.int32), np.array(row["labels"]) >= 0) for row in rows]


def ceiling(flops_per_token: float) -> float:
    """Tokens a second if every FLOP ran as fast as this CPU's best large matrix product."""
    left, right, best = torch.randn(2048, 2048), torch.randn(2048, 2048), 0.0
    for _ in range(10):
        started = time.perf_counter()
        left @ right
        best = max(best, 2 * 2048**3 / (time.perf_counter() - started))
    return best / flops_per_token


def data_table(name: str, arguments: list[str]) -> str:
    printed = subprocess.run(
        [*LAUNCH, "data", f"model.name={name}", *arguments, "eval.size=0", "--json"], capture_output=True, check=True
    )
    sequences = as_sequences(map(json.loads, printed.stdout.splitlines()))
    sizes = np.array([len(each.ids) for each in sequences])
    steps = sizes[: len(sizes) // (2 * BATCH) * 2 * BATCH].reshape(-1, 2 * BATCH)
    padded = steps.reshape(-1, 2, BATCH).max(axis=2) * BATCH
    ours = np.array(
        [
            [
                sum(step[batch].sum() for batch in batches)
                for batches in MicroBatcher(step, [1, 1], [2**20] * 2, False).split()
            ]
            for step in steps
        ]
    )
    table, first = [], sequences[:BATCH]
    for label, loads, fast in (("launch", ours, True), ("padded, full logits", padded, False)):
        flops, peak = one_step(name, first, fast)
        imbalance = (loads.max(axis=1) / loads.min(axis=1) - 1).max()
        per_target = flops / sum(each.loss_mask.sum() for each in first)
        table.append(
            (
                label,
                f"{1 - steps.sum() / loads.sum():.0%}",
                f"{per_target / 1e6:,.0f}",
                f"{peak / GIB:.2f}",
                f"{imbalance:.1%}",
            )
        )
    return markdown(("", "padding", "MFLOP a trained token", "activation GiB", "worst imbalance"), table)


def _bytes_sent(name: str, args: Any) -> int:
    """To other ranks, around a ring of all of them."""
    if name in ("_allgather_base_", "_reduce_scatter_base_"):
        return abs(args[0].nbytes - args[1].nbytes)
    if name == "alltoall_base_":
        return round(args[1].nbytes * (1 - args[4][torch.distributed.get_rank()] / max(sum(args[4]), 1)))
    if name == "allreduce_":
        return round(2 * sum(each.nbytes for each in args[0]) * (1 - 1 / torch.distributed.get_world_size()))
    return 0


class Collectives(TorchDispatchMode):
    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.counts["collectives"] += func.namespace == "c10d"
        self.counts["bytes"] += _bytes_sent(func.overloadpacket.__name__, args) if func.namespace == "c10d" else 0
        return func(*args, **(kwargs or {}))


class HostReads(TorchFunctionMode):
    """Reads of a tensor's value. On a GPU, each of those in a pass or an update would wait for the device."""

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self.counts = counts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.counts["host syncs"] += func.__name__ in ("item", "tolist", "__bool__", "__float__", "__int__")
        return func(*args, **(kwargs or {}))


def count_in_worker(paths: list[str]) -> None:
    from launcher.run.folder import RunFolder
    from launcher.train.passes import Passes
    from launcher.train.watchdog import Watchdog
    from launcher.train.worker import join, train

    train_step, counts, rank = Passes.train_step, Counter[str](), int(os.environ["RANK"])

    def counting(*arguments: Any, **options: Any) -> Any:
        counts.clear()
        with Collectives(counts), HostReads(counts):
            return train_step(*arguments, **options)

    Passes.train_step = counting
    for folder in map(RunFolder, map(Path, paths)):
        if rank == 0:
            folder.begin_attempt()
        watchdog = Watchdog(folder, folder.plan(), rank)
        train(folder, folder.plan(), join(folder.plan(), watchdog), watchdog, print)
        watchdog.record_end("done")
        (folder.path / f"counts-{rank}.json").write_text(json.dumps(counts))


def counted(folders: Iterable[Path], ranks: int) -> None:
    """Trains each, and leaves every rank's counts of the last step in it."""
    command = [*TORCHRUN, f"--nproc-per-node={ranks}", "-m", "benchmarks.work", "--count", *folders]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def traffic_table(scratch: Path) -> str:
    model = random_model(
        scratch / "model",
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=4,
        num_attention_heads=4,
        vocab_size=259,
    )
    common = [
        f"model.name={model}",
        f"data.path={write_jsonl(scratch / 'rows.jsonl', random_rows(16, 16))}",
        "data.max_length=16",
        "eval.size=0",
    ]
    common += [
        "method=full",
        "hardware=2cpu",
        f"hardware.cache_dir={scratch}",
        "memory.micro_batch_tokens=16",
        "train.steps=2",
    ]
    folders = {strategy: scratch / strategy for strategy in ("ddp", "fsdp", "zero1", "zero2", "zero3")}
    for strategy, folder in folders.items():
        plan(*common, f"strategy={strategy}", "--out", folder)
    counted(folders.values(), 2)
    counts = {strategy: json.loads((folder / "counts-0.json").read_text()) for strategy, folder in folders.items()}
    return markdown(
        ("4 blocks, 4 micro-batches", "collectives a step", "host syncs a step"),
        [(name, each["collectives"], each["host syncs"]) for name, each in counts.items()],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*", metavar="KEY=VALUE", help="the data, such as data.path=FILE data.limit=64")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--count", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.count:
        count_in_worker(options.count)
    elif options.data:
        print(data_table(options.model, options.data))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            print(traffic_table(Path(scratch)))


if __name__ == "__main__":
    main()
