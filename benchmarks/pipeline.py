"""On SmolLM2: stages that are killed against separate runs, and wrong answers that `launch eval --rows` is to find."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.common import launch, read_lines
from launcher.check.tiny import write_jsonl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
JOB = ["recipe=stages_sums", "checkpoint.every=2steps"]
STAGES = ("1-sft", "2-dpo", "3-grpo")


def killed_in_the_second_stage(run: Path) -> int:
    """Returns the steps that it had taken there."""
    process = psutil.Popen([sys.executable, "-m", "launcher", *JOB, f"output_dir={run}"], stdout=subprocess.DEVNULL)
    while len(lines := read_lines(run / STAGES[1] / "metrics.jsonl")) < 3:
        if process.poll() is not None:
            sys.exit("The job ended before it could be killed.")
        time.sleep(0.1)
    for each in (process, *process.children(recursive=True)):
        each.kill()
    process.wait()
    return len(lines)


def stages(folder: Path) -> None:
    from safetensors.torch import load_file

    print(f"Killed after step {killed_in_the_second_stage(folder / 'all')} of {STAGES[1]}.", flush=True)
    launch("resume", folder / "all")
    before: object = MODEL
    for stage in STAGES:
        launch(*JOB, f"stage={stage[2:]}", f"model.name={before}", f"output_dir={folder / stage}")
        runs, before = (folder / "all" / stage, folder / stage), folder / stage
        lines = zip(*(read_lines(run / "metrics.jsonl") for run in runs), strict=True)
        ours, theirs = (load_file(run / "model/adapter_model.safetensors") for run in runs)
        print(
            f"{stage}: losses differ by {max(abs(a['loss'] - b['loss']) for a, b in lines):.1g}, "
            f"and weights by {max(float((ours[name] - theirs[name]).abs().max()) for name in ours):.1g}"
        )
    same = read_lines(runs[0] / "rollouts.jsonl") == read_lines(runs[1] / "rollouts.jsonl")
    print(f"The rollouts are {'the same' if same else 'not the same'}.")


def order(chance: random.Random) -> dict[str, str]:
    count, size = chance.randint(1, 9), chance.choice(["small", "medium", "large"])
    drink = chance.choice(["tea", "latte", "mocha", "chai", "espresso", "cocoa", "lemonade", "cortado"])
    opening = chance.choice(["I'd like", "Can I get", "We need", "Please bring", "Make it", "Just"])
    return {"prompt": f"{opening} {count} {size} {drink}.", "response": json.dumps([drink, size, count])}


def wrong_answers(folder: Path) -> None:
    """Each planted answer is another order's, so it is well formed."""
    chance = random.Random(0)
    rows, planted = [order(chance) for _ in range(1000)], set(chance.sample(range(1, 1001), 10))
    for line in planted:
        while (other := order(chance)["response"]) == rows[line - 1]["response"]:
            continue
        rows[line - 1]["response"] = other
    data = write_jsonl(folder / "orders.jsonl", rows)
    launch(f"model.name={MODEL}", f"data.path={data}", "model.chat_template=plain", f"output_dir={folder / 'run'}")
    print(launch("eval", folder / "run", "--rows", folder / "rows.jsonl"))
    lines = read_lines(folder / "rows.jsonl")
    places = [place for place, line in enumerate(lines, 1) if line["row"] in planted]
    print(f"Of {len(lines)} rows, the planted ones are at {places}.")
    print(f"The tenth loss is {lines[9]['loss']:.3f}, and the next {lines[10]['loss']:.3f}.")


def main() -> None:
    parts = {"stages": stages, "rows": wrong_answers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    with tempfile.TemporaryDirectory() as scratch:
        parts[parser.parse_args().part](Path(scratch))


if __name__ == "__main__":
    main()
