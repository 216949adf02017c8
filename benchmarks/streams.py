"""A stream's time to step 1 and memory on a small and on a large corpus, and its reader's speed on one core."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.common import read_lines

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARD_BYTES = 30 * 10**6
SETTINGS = [
    f"model.name={MODEL}",
    "data.stream=true",
    "data.max_length=256",
    "eval.size=4",
    "train.global_batch_size=4",
]


def documents(seed: int, size: int) -> list[str]:
    """Of the tokenizer's own words, the commoner ones more often."""
    from transformers import AutoTokenizer

    vocabulary = sorted(AutoTokenizer.from_pretrained(MODEL).get_vocab().items(), key=lambda item: item[1])
    words = [word[1:] for word, _ in vocabulary if word.startswith("Ġ") and word[1:].isalpha() and word[1:].isascii()]
    chance = random.Random(seed)
    drawn = chance.choices(words, [1 / rank for rank in range(10, len(words) + 10)], k=size // 5)
    found, at = [], 0
    while at < len(drawn):
        found.append(" ".join(drawn[at : (at := at + chance.randint(100, 1500))]) + ".")
    return found


def write_shards(folder: Path, count: int, kind: str = "text") -> Path:
    """Each has the same documents in another order, with its own number in them."""
    folder.mkdir()
    texts = documents(0, SHARD_BYTES)
    for number in range(count):
        random.Random(number).shuffle(texts)
        with (folder / f"{number:03}.jsonl").open("w", encoding="utf-8") as file:
            for text in (f"{number}: {each}" for each in texts):
                row = {"text": text} if kind == "text" else {"prompt": text[:200], "response": text[200:1000] or "No."}
                if file.write(json.dumps(row) + "\n") and file.tell() > SHARD_BYTES:
                    break
    return folder


def start_up(data: Path, folder: Path) -> tuple[float, float]:
    """Seconds to the end of step 1, and the peak GiB of all the run's processes until step 3."""
    run, started, peak = folder / "run", time.time(), 0
    arguments = [
        *SETTINGS,
        f"data.path={data}",
        "train.steps=3",
        f"output_dir={run}",
        f"hardware.cache_dir={folder}/cache",
    ]
    process = psutil.Popen([sys.executable, "-m", "launcher", *arguments], stdout=subprocess.DEVNULL)
    while process.poll() is None and len(read_lines(run / "metrics.jsonl")) < 3:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
        time.sleep(0.1)
    if process.wait():
        sys.exit(f"The run on {data} failed.")
    return read_lines(run / "metrics.jsonl")[0]["time"] - started, peak / 2**30


def reader_speed(data: Path, tokens: int = 4 * 10**6) -> float:
    from launcher.data.stream.mixing import KeptApart, Mixer
    from launcher.spec.compose import compose

    spec = compose([*SETTINGS[:2], f"data.path={data}", "train.steps=1", "train.global_batch_tokens=65536"])
    started, count = time.perf_counter(), 0
    for step in Mixer(spec, KeptApart()).steps():
        if (count := count + sum(each.size for each in step.examples)) >= tokens:
            break
    return count / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2)
    options, cores = parser.parse_args(), os.sched_getaffinity(0)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        corpora = {"30 MB": write_shards(root / "small", 1), "3 GB": write_shards(root / "large", 100)}
        for repeat in range(options.repeats):
            for name, data in corpora.items():
                seconds, memory = start_up(data, root / f"{data.name}-{repeat}")
                print(f"{name}: step 1 ends after {seconds:.1f} s, peak {memory:.2f} GiB", flush=True)
        os.sched_setaffinity(0, {min(cores)})
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        for name, data in {"plain text": corpora["3 GB"], "dialogues": write_shards(root / "chat", 8, "chat")}.items():
            print(f"The reader alone, on one core, on {name}: {reader_speed(data):,.0f} tokens/s")


if __name__ == "__main__":
    main()
