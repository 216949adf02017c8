"""Exports of Llama-, Qwen- and Gemma-style models, judged by transformers 4 and by llama.cpp.

Small bases are made under transformers 4, and some are saved again by the installed version. Each learns a few answers
through the real command, and is exported. Version 4 must give the same tokens and logits as the installed one.
llama.cpp must convert it, and give the same answers. With `--export`, that is asked of an export of yours instead.

They need an environment of their own:

    micromamba create -p LLAMA -c conda-forge llama.cpp=8646
    python -m venv OLD && OLD/bin/pip install torch 'transformers==4.57.*' sentencepiece protobuf gguf
"""

import argparse
import json
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from launcher.check import tiny
from launcher.check.batch import LAUNCH

HERE = Path(__file__).parent
HELPER = ["-P", HERE / "transformers_4.py"]  # or the files beside it would hide libraries of the same names
BYTE_PAIRS = "HuggingFaceTB/SmolLM2-135M"
ROWS = [
    {"prompt": "One large mocha to go", "response": "A mocha, large, to go."},
    {"prompt": "Two small teas", "response": "Two teas, small, for here."},
    {"prompt": "A latte with oat milk", "response": "One latte with oat milk."},
]
CHATML = ["model.chat_template=chatml", "model.add_tokens=<|im_start|>,<|im_end|>"]
YARN = ["model.config.rope_parameters.rope_type=yarn", "model.config.rope_parameters.factor=4"]
# Each case's base, whether the installed transformers has saved that again, and its settings.
CASES = {
    "Llama 2, QLoRA": ("llama-2", False, ["method=qlora", "lora.also_train=lm_head"]),
    "Llama 2, new chat tokens": ("llama-2", False, ["method=lora", *CHATML]),
    "Llama 3, full": ("llama-3", False, ["method=full"]),
    "Llama 3 saved by version 5, full": ("llama-3", True, ["method=full", "model.chat_template=chatml"]),
    "Qwen 3, LoRA on its tied head, YaRN": ("qwen-3", False, ["lora.targets=all-linear,lm_head", *YARN]),
    "Qwen 3 saved by version 5, full": ("qwen-3", True, ["method=full"]),
    "Gemma 2, DoRA": ("gemma-2", False, ["lora.dora=true", "lora.also_train=embed_tokens"]),
    "Gemma 3, full": ("gemma-3", False, ["method=full"]),
    "Gemma 3 saved by version 5, full": ("gemma-3", True, ["method=full"]),
}
TOLERANCE = 1e-4


def execute(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{command[1:3]} ended with code {done.returncode}:\n{(done.stdout + done.stderr)[-1500:]}")


def prompt_texts(export: Path, prompts: list[str]) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(export)
    if not tokenizer.chat_template:
        return [prompt + "\n" for prompt in prompts]
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    return [tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) for chat in chats]


def logit_gap(export: Path, texts: list[str], old_python: Path, scratch: Path) -> float:
    """The largest difference between the two versions. Infinite if their tokens differ."""
    found = []
    for python in (old_python, LAUNCH[0]):
        execute(python, *HELPER, "run", export, json.dumps(texts), scratch / "logits.pt")
        found.append(torch.load(scratch / "logits.pt"))
    pairs = list(zip(*found, strict=True))
    if not all(torch.equal(old[0], new[0]) for old, new in pairs):
        return float("inf")
    return max(float((old[1] - new[1]).abs().max()) for old, new in pairs)


@contextmanager
def llama_server(llama: Path, model: Path) -> Iterator[str]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--ctx-size", "2048"]
    command = [llama / "bin/llama-server", "--model", model, "--host", "127.0.0.1", "--port", str(port), *exact]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    ask(f"http://127.0.0.1:{port}/health")
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def ask(url: str, body: dict[str, Any] | None = None) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode() if body else None)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
        return json.load(answer)


def answers(export: Path, texts: list[str], options: argparse.Namespace, scratch: Path) -> list[tuple[str, str]]:
    """Greedy ones, from the installed transformers and from llama.cpp. Each stops where its own files tell it to."""
    gguf = scratch / "model.gguf"
    execute(options.python, options.llama / "bin/convert_hf_to_gguf.py", export, "--outfile", gguf, "--outtype", "f32")
    tokenizer, found = AutoTokenizer.from_pretrained(export), []
    model = AutoModelForCausalLM.from_pretrained(export, dtype=torch.float32, attn_implementation="eager")
    with llama_server(options.llama, gguf) as url:
        for text in texts:
            ids = tokenizer(text, add_special_tokens=not tokenizer.chat_template, return_tensors="pt")
            own = model.generate(**ids, max_new_tokens=options.max_tokens, do_sample=False)[
                0, ids["input_ids"].shape[1] :
            ]
            tokens = ask(f"{url}/tokenize", {"content": text, "add_special": not tokenizer.chat_template})["tokens"]
            theirs = ask(f"{url}/completion", {"prompt": tokens, "n_predict": options.max_tokens, "temperature": 0})
            found.append((tokenizer.decode(own, skip_special_tokens=True).strip(), theirs["content"].strip()))
    return found


def judge(name: str, export: Path, prompts: list[str], options: argparse.Namespace, scratch: Path) -> bool:
    texts = prompt_texts(export, prompts)
    gap, said = logit_gap(export, texts, options.python, scratch), answers(export, texts, options, scratch)
    same = sum(own == theirs for own, theirs in said)
    print(f"| {name} | {gap:.0e} | {same} of {len(said)} | {said[0][1][:40]!r} |", flush=True)
    for own, theirs in filter(lambda pair: pair[0] != pair[1], said):
        print(f"  transformers: {own!r}\n  llama.cpp:    {theirs!r}")
    return gap <= TOLERANCE and same == len(said)


def trained_export(base: Path, is_saved_again: bool, settings: list[str], folder: Path) -> Path:
    if is_saved_again:
        for kind in (AutoModelForCausalLM, AutoTokenizer):
            kind.from_pretrained(base).save_pretrained(folder / "base")
        for pieces in base.glob("tokenizer.model"):  # version 5 leaves it out
            shutil.copy(pieces, folder / "base")
        base = folder / "base"
    job = [f"model.name={base}", f"data.path={tiny.write_jsonl(folder / 'rows.jsonl', ROWS)}", "hardware=cpu"]
    job += [f"hardware.cache_dir={folder / 'cache'}", "train.steps=60", "train.lr=5e-3", "eval.size=0"]
    execute(*LAUNCH, *job, *settings, f"output_dir={folder / 'run'}")
    execute(*LAUNCH, "export", folder / "run", "--out", folder / "export")
    return folder / "export"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", type=Path, help="OLD/bin/python")
    parser.add_argument("llama", type=Path, help="LLAMA")
    parser.add_argument("--export", type=Path, help="an export to judge")
    parser.add_argument("--prompts", nargs="+", default=[row["prompt"] for row in ROWS])
    parser.add_argument("--max-tokens", type=int, default=24)
    parser.add_argument("--only", default="", help="a part of the cases' names")
    options, passed = parser.parse_args(), []
    print(
        "| case | largest logit gap under transformers 4 | same answers in llama.cpp | the first |\n"
        + "| --- " * 4
        + "|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        if options.export:
            return int(not judge(options.export.name, options.export, options.prompts, options, root))
        execute(options.python, *HELPER, "make", root, HERE.parent / "docs/results.md", BYTE_PAIRS)
        for number, (name, (base, is_saved_again, settings)) in enumerate(CASES.items()):
            if options.only in name:
                (folder := root / str(number)).mkdir()
                export = trained_export(root / base, is_saved_again, settings, folder)
                passed.append(judge(name, export, options.prompts, options, folder))
    return int(not all(passed))


if __name__ == "__main__":
    raise SystemExit(main())
