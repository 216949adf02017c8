"""What the benchmarks share."""

import json
import random
import sys
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

from launcher.cli.main import dispatch

LAUNCH = [sys.executable, "-m", "launcher"]
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]


def plan(*arguments: object) -> dict[str, Any]:
    """`launch plan --json`, in this process."""
    with redirect_stdout(StringIO()) as printed:
        dispatch(["plan", *map(str, arguments), "--json"])
    return json.loads(printed.getvalue())


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n")[:-1]] if path.exists() else []


def write_lines(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def random_model(folder: Path, model_type: str = "llama", dtype: str = "float32", **shape: Any) -> Path:
    """Random weights and a tokenizer of one token a byte, so that a row's length in tokens is known."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from launcher.models.tokenizer import byte_tokenizer

    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **shape)
    AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def random_rows(count: int, tokens: int) -> list[dict[str, str]]:
    """Each is exactly `tokens` long under the byte tokenizer, and all but its first two are trained."""
    chance = random.Random(0)
    parts = ("response", "chosen", "rejected")
    return [
        {"prompt": "?", **{part: "".join(chance.choices("abcdefgh", k=tokens - 3)) for part in parts}}
        for _ in range(count)
    ]


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))
