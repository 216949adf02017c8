"""Online RL through the real command: how well it learns and how fast, beside TRL, and with a real vLLM."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks import rl_tasks
from benchmarks.common import read_lines
from launcher.check.batch import LAUNCH
from launcher.check.report import markdown
from launcher.plan.environment import ALLOCATOR_SETTINGS
from launcher.units import GIB

REWARDS = rl_tasks.__file__
OUR_SETTINGS = {"launch": [], "launch, two passes": ["memory.micro_batch_tokens=320"]}
_IN_PARTS = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4}
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "one pass": {},
    "four passes": _IN_PARTS,
    "eight passes": {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 8},
    "four passes, continuous batching": {
        **_IN_PARTS,
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {"num_blocks": 160, "page_size": 16, "max_batch_tokens": 512},
    },
}


@dataclass(frozen=True)
class Task:
    base: str
    reward: str
    method: str
    prompts: int
    tokens: int
    steps: int
    lr: float

    def model(self, folder: Path) -> str:
        return self.base if "/" in self.base else str(folder / self.base)


TASKS = {
    "characters": Task("tiny", "wanted_characters", "full", prompts=8, tokens=12, steps=40, lr=3e-3),
    "sums": Task("HuggingFaceTB/SmolLM2-135M-Instruct", "bare_sum", "lora", prompts=4, tokens=16, steps=16, lr=3e-4),
}


@dataclass(frozen=True)
class Outcome:
    steps: list[dict[str, Any]]
    peak: int
    """The most that all of the command's processes held together. Mapped files count once."""

    @property
    def seconds_a_step(self) -> float:
        """After the first."""
        return float((self.steps[-1]["time"] - self.steps[0]["time"]) / (len(self.steps) - 1))

    def reward(self, steps: slice) -> float:
        return statistics.fmean(line["reward"] for line in self.steps[steps])


def _run(command: list[Any], lines: Path, environment: dict[str, str] | None = None) -> Outcome:
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(
            list(map(str, command)), stdout=output, stderr=subprocess.STDOUT, env=os.environ | (environment or {})
        )
        peak = 0
        while process.poll() is None:
            with suppress(psutil.Error):
                held = [each.memory_info() for each in (process, *process.children(recursive=True))]
                peak = max(peak, sum(each.rss - each.shared for each in held) + max(each.shared for each in held))
            time.sleep(0.2)
        if process.returncode:
            output.seek(0)
            sys.exit(output.read()[-4000:])
    return Outcome(read_lines(lines), peak)


def launch(folder: Path, *settings: str) -> Outcome:
    run = Path(tempfile.mkdtemp(dir=folder), "run")
    common = ["hardware=cpu", "eval.size=0", "train.schedule=constant", f"hardware.cache_dir={folder}"]
    return _run([*LAUNCH, *common, *settings, f"output_dir={run}"], run / "metrics.jsonl")


def ours(folder: Path, name: str, seed: int, steps: int, *settings: str) -> Outcome:
    task = TASKS[name]
    return launch(
        folder,
        *("objective=grpo", f"model.name={task.model(folder)}", f"data.path={folder / name}.jsonl"),
        *(f"rl.reward={REWARDS}:{task.reward}", f"method={task.method}", f"rl.max_tokens={task.tokens}"),
        *(f"train.global_batch_size={task.prompts}", f"train.steps={steps}", f"train.lr={task.lr}"),
        *(f"train.seed={seed}", *settings),
    )


def theirs(
    folder: Path, name: str, seed: int, steps: int, settings: dict[str, Any], allocator: bool = False
) -> Outcome:
    command = [
        sys.executable,
        "-m",
        "benchmarks.rl_trl",
        folder,
        name,
        seed,
        steps,
        json.dumps(settings),
        folder / "out",
    ]
    return _run(command, folder / "out", ALLOCATOR_SETTINGS["cpu"] if allocator else None)


def doors_settings(folder: Path) -> tuple[list[str], list[str]]:
    """For the fine-tune that teaches the form of a call, and for the RL that starts from it as `FOLDER/sft`."""
    sft = [
        f"model.name={folder / 'blank'}",
        f"data.path={folder / 'guesses.jsonl'}",
        "train.steps=300",
        "train.lr=3e-3",
    ]
    rl = ["objective=grpo", f"model.name={folder / 'sft'}", f"data.path={folder / 'doors.jsonl'}", "rl.reward=exact"]
    rl += [f"rl.environment={REWARDS}:Doors", "rl.max_tokens=64", "data.max_length=16", "train.lr=5e-4"]
    common = ["method=full", "hardware=cpu", "eval.size=0", "train.schedule=constant", f"hardware.cache_dir={folder}"]
    return [*common, *sft, "train.global_batch_size=16", f"output_dir={folder / 'sft'}"], [*common, *rl]


def _curve(outcome: Outcome) -> list[str]:
    return [f"{outcome.reward(steps):.2f}" for steps in (slice(1), slice(-6, None))]


def learning(folder: Path, options: argparse.Namespace) -> Iterator[list[Any]]:
    yield ["task", "tool", "seed", "reward at step 1", "over the last 6 steps"]
    for name in options.tasks:
        if name == "doors":
            rl_tasks.write_doors(folder)
            sft, rl = doors_settings(folder)
            subprocess.run([*LAUNCH, *sft], check=True, capture_output=True)
        for seed in range(options.seeds):
            if name == "doors":
                yield [name, "launch", seed, *_curve(launch(folder, *rl, "train.steps=40", f"train.seed={seed}"))]
                continue
            yield [name, "launch", seed, *_curve(ours(folder, name, seed, TASKS[name].steps))]
            yield [name, "TRL", seed, *_curve(theirs(folder, name, seed, TASKS[name].steps, {}))]


def speed(folder: Path, options: argparse.Namespace) -> Iterator[list[Any]]:
    yield ["", "seed", "seconds a step", "peak GiB", "reward over the last 6 steps"]
    for seed in range(options.seeds):
        for name in (*OUR_SETTINGS, *options.settings):
            if name in OUR_SETTINGS:
                outcome = ours(folder, "sums", seed, options.steps, *OUR_SETTINGS[name])
            else:
                outcome = theirs(folder, "sums", seed, options.steps, TRL_SETTINGS[name], allocator=True)
            figures = f"{outcome.seconds_a_step:.1f}", f"{outcome.peak / GIB:.2f}", _curve(outcome)[1]
            yield [name if name in OUR_SETTINGS else f"TRL, {name}", seed, *figures]


def vllm(folder: Path, options: argparse.Namespace) -> Iterator[list[Any]]:
    yield ["sums with vLLM", "reward at step 1", "over the last 6 steps", "largest logprob_gap"]
    for setting in options.cases:
        engine = ["rl.engine=vllm", f"hardware.vllm={options.environment}"]
        outcome = ours(folder, "sums", 0, options.steps, *engine, *setting.split())
        yield [setting, *_curve(outcome), f"{max(line['logprob_gap'] for line in outcome.steps):.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True)
    of_learning, of_speed, of_vllm = (parts.add_parser(each.__name__) for each in (learning, speed, vllm))
    of_learning.add_argument("--tasks", nargs="+", default=[*TASKS, "doors"], choices=[*TASKS, "doors"])
    of_speed.add_argument("--settings", nargs="*", default=list(TRL_SETTINGS), choices=TRL_SETTINGS)
    of_vllm.add_argument("environment", help="the folder of one that has vLLM")
    of_vllm.add_argument("--cases", nargs="+", default=["method=lora", "method=qlora"], help="overrides")
    for each, part in ((of_learning, learning), (of_speed, speed), (of_vllm, vllm)):
        each.set_defaults(part=part)
        each.add_argument("--seeds", type=int, default=1)
        each.add_argument("--steps", type=int, default=TASKS["sums"].steps, help="of `sums`")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory(prefix="launch-rl-") as scratch:
        rl_tasks.write_characters_and_sums(Path(scratch))
        for row in options.part(Path(scratch), options):
            print(*row, file=sys.stderr)
            rows.append(row)
    print(markdown(rows[0], rows[1:]))


if __name__ == "__main__":
    main()
