"""Training on images: whether it learns, its speed beside TRL's, its peak beside the plan's, and preparing at scale."""

import argparse
import io
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks import memory_measured
from benchmarks.common import plan, read_lines
from benchmarks.speed import timed
from launcher.check import tiny
from launcher.check.batch import LAUNCH
from launcher.check.report import markdown
from launcher.plan.environment import ALLOCATOR_SETTINGS
from launcher.units import GIB, MIB

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE, BATCH, LR = "data.max_image_tokens=128", 8, 1e-4
WORDS = ["the", "a", "train", "leaves", "at", "seven", "and", "carries", "twelve", "boxes", "of", "tea", "to", "town"]
# Rows in a pass. More than one are padded, as TRL does not pack images.
TRL_PASSES = (1, 2, BATCH)
PEAKS = (
    f"{ONE_TILE}",
    f"{ONE_TILE} model.train_towers=true",
    f"{ONE_TILE} model.train_towers=true memory.activation_checkpointing=true",
    f"{ONE_TILE} method=full model.train_towers=true",
    f"{ONE_TILE} hardware=2cpu strategy=fsdp",
    "data.max_image_tokens=400 memory.activation_checkpointing=true",
)


def _photo(chance: random.Random, size: tuple[int, int]) -> bytes:
    Image.frombytes("RGB", (8, 8), chance.randbytes(192)).resize(size).save(content := io.BytesIO(), "JPEG")
    return content.getvalue()


def mixed_rows(folder: Path, count: int) -> Path:
    """They have 1, 0, 2 and 0 images in turn. Questions have 10 to 60 words, and answers 20 to 200."""
    chance, rows = random.Random(0), []
    for number in range(count):
        files = [f"{number}-{at}.jpg" for at in range((1, 0, 2, 0)[number % 4])]
        for name in files:
            (folder / name).write_bytes(_photo(chance, chance.choice([(640, 480), (480, 640), (800, 400)])))
        prompt, answer = (" ".join(chance.choices(WORDS, k=chance.randint(*each))) for each in ((10, 60), (20, 200)))
        parts = [*({"type": "image"} for _ in files), {"type": "text", "text": prompt}]
        completion = [{"role": "assistant", "content": [{"type": "text", "text": answer}]}]
        rows.append({"prompt": [{"role": "user", "content": parts}], "completion": completion, "images": files})
    return tiny.write_jsonl(folder / "rows.jsonl", rows)


def learning(options: argparse.Namespace, scratch: Path) -> int:
    """The shipped recipe, scored on new pictures. Stock transformers must give its export the same answers."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    run, fresh, merged = options.run or scratch / "run", scratch / "fresh", scratch / "merged"
    drawing = Path(__file__).parents[1] / "examples/signals.py"
    subprocess.run([sys.executable, drawing, fresh, "--seed=1", "--rows=24"], check=True)
    commands = [] if options.run else [["recipe=images_smolvlm", f"output_dir={run}"]]
    commands += [["eval", run, "--compare", f"eval.path={fresh / 'rows.jsonl'}"], ["export", run, "--out", merged]]
    for command in commands:
        subprocess.run([*LAUNCH, *command], check=True)
    before, after = json.loads((run / "evaluation.json").read_text())
    model, processor, same = (
        AutoModelForImageTextToText.from_pretrained(merged),
        AutoProcessor.from_pretrained(merged),
        0,
    )
    for row, ours in zip(read_lines(fresh / "rows.jsonl"), after["answers"], strict=True):
        parts = [{"type": "image", "path": str(fresh / row["image"])}, {"type": "text", "text": row["prompt"]}]
        settings = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template([{"role": "user", "content": parts}], **settings)
        made = model.generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :]
        same += processor.decode(made, skip_special_tokens=True) == ours["answer"]
    scores = [each["metrics"]["eval_exact_match"] for each in (before, after)]
    print(f"Right before: {scores[0]:.0%}. After: {scores[1]:.0%}. The export gives {same} of 24 the same answer.")
    return int(not (scores[0] < 0.1 and scores[1] > 0.9 and same == 24))


def _launch_steps(rows: Path, out: Path) -> tuple[list[dict[str, Any]], int]:
    keys = [f"model.name={MODEL}", f"data.path={rows}", ONE_TILE, f"train.global_batch_size={BATCH}", f"train.lr={LR}"]
    keys += ["train.schedule=constant", "train.shuffle=false", "eval.size=0", "data.train_after_end=true"]
    keys += [f"hardware.cache_dir={rows.parent}", "hardware=cpu", f"output_dir={out}"]
    _, resident = timed([*LAUNCH, *keys], out.with_suffix(".log"))
    return [{"loss": each["loss"], "ended": each["time"]} for each in read_lines(out / "metrics.jsonl")], resident


def _trl_steps(rows: Path, out: Path, processor: Path, per_pass: int) -> tuple[list[dict[str, Any]], int]:
    job = {"model": MODEL, "processor": str(processor), "rows": str(rows), "out": str(out), "lr": LR}
    job |= {"per_pass": per_pass, "passes": BATCH // per_pass}
    environment = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0))), **ALLOCATOR_SETTINGS["cpu"]}
    command = [sys.executable, "-m", "benchmarks.media_trl", json.dumps(job)]
    _, resident = timed(command, out.with_suffix(".log"), **environment)
    return json.loads((out / "steps.json").read_text()), resident


def speed(options: argparse.Namespace, scratch: Path) -> int:
    rows, runs = mixed_rows(scratch, BATCH * options.steps), dict[str, list[Any]]()
    for repeat in range(options.repeats):
        runs.setdefault("launch", []).append(_launch_steps(rows, scratch / f"launch-{repeat}"))
        for count in options.per_pass:
            found = _trl_steps(rows, scratch / f"trl-{count}-{repeat}", scratch / "launch-0/model", count)
            runs.setdefault(f"TRL, {count} in a pass", []).append(found)
    seconds = {
        name: statistics.median((steps[-1]["ended"] - steps[0]["ended"]) / (len(steps) - 1) for steps, _ in found)
        for name, found in runs.items()
    }
    ours = [step["loss"] for step in runs["launch"][0][0]]
    gaps = {
        name: max(abs(a - b["loss"]) for a, b in zip(ours, found[0][0], strict=True)) for name, found in runs.items()
    }
    table = [
        (name, f"{each:.1f}", f"{each / seconds['launch']:.2f}", f"{runs[name][0][1] / GIB:.1f}", f"{gaps[name]:.0e}")
        for name, each in seconds.items()
    ]
    print(markdown(["", "seconds a step", "over launch's", "peak GiB", "gap in the loss"], table))
    best = min(each for name, each in seconds.items() if name != "launch")
    return int(best < 1.3 * seconds["launch"] or max(gaps.values()) > 1e-3)


def memory(options: argparse.Namespace, scratch: Path) -> int:
    chance = random.Random(0)
    for number in range(4):
        (scratch / f"{number}.jpg").write_bytes(_photo(chance, (640, 640)))
    made_up = [{"prompt": "What is it?", "response": "tea " * 24, "image": f"{number}.jpg"} for number in range(4)]
    keys = [f"model.name={MODEL}", f"data.path={tiny.write_jsonl(scratch / 'rows.jsonl', made_up)}", "eval.size=0"]
    keys += ["hardware=cpu", f"hardware.cache_dir={scratch}", "train.steps=1", "train.global_batch_size=2"]
    settings = [each for each in PEAKS if options.only in each]
    plans = {
        scratch / f"run-{at}": plan(*keys, *each.split(), "--out", scratch / f"run-{at}")
        for at, each in enumerate(settings)
    }
    table, errors = [], []
    for setting, made, peak in zip(settings, plans.values(), memory_measured.peaks(plans, scratch), strict=True):
        predicted = made["ranks"][0]["peak_bytes"]
        errors.append(predicted / peak - 1)
        table.append((f"`{setting}`", f"{predicted / MIB:,.0f}", f"{peak / MIB:,.0f}", f"{errors[-1]:+.1%}"))
    print(markdown(["setting", "predicted MiB", "measured MiB", "error"], table))
    return int(max(map(abs, errors)) > 0.1)


def _rows_with_photos(folder: Path, count: int) -> Iterator[dict[str, str]]:
    """Nearly every photo has a size of its own."""
    chance = random.Random(0)
    for number in range(count):
        (folder / f"{number}.jpg").write_bytes(_photo(chance, (chance.randint(100, 500), chance.randint(100, 500))))
        yield {"prompt": "What is it?", "response": " ".join(chance.choices(WORDS, k=20)), "image": f"{number}.jpg"}


def scale(options: argparse.Namespace, scratch: Path) -> int:
    rows, table, peaks = (
        tiny.write_jsonl(scratch / "rows.jsonl", _rows_with_photos(scratch, max(options.images))),
        [],
        [],
    )
    for count in options.images:
        cache, started = scratch / f"cache-{count}", time.time()
        keys = [f"model.name={MODEL}", f"data.path={rows}", f"data.limit={count}", "data.max_length=2048"]
        peaks.append(timed([*LAUNCH, "data", *keys, f"hardware.cache_dir={cache}"], scratch / "log")[1])
        on_disk = sum(file.stat().st_size for file in cache.rglob("*"))
        table.append((f"{count:,}", f"{time.time() - started:.0f}", f"{peaks[-1] / GIB:.2f}", f"{on_disk / MIB:.0f}"))
    print(markdown(["images", "seconds", "peak RSS GiB", "cache MiB"], table))
    return int(peaks[-1] > 1.1 * peaks[0])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["learning", "speed", "memory", "scale"])
    parser.add_argument("--run", type=Path, help="learning: a finished run of the recipe")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--per-pass", type=int, nargs="+", default=TRL_PASSES, help="speed: TRL's rows in a pass")
    parser.add_argument("--only", default="", help="memory: the settings that contain this")
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, 100_000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        parts = {each.__name__: each for each in (learning, speed, memory, scale)}
        return parts[options.part](options, Path(scratch))


if __name__ == "__main__":
    sys.exit(main())
