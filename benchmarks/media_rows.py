"""Rows with made-up pictures and recordings, and what stock transformers makes of each alone."""

from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from PIL import Image
from torch.nn import functional

from launcher.check import tiny

RATE = 16_000
_SIZES = [(90, 60), (40, 100), (64, 64), (120, 30), (33, 47)]
_SECONDS = [0.4, 1.3, 0.9]


def _file(kind: str, number: int, folder: Path) -> str:
    chance = np.random.RandomState(number)
    if kind == "audio":
        samples = chance.uniform(-0.3, 0.3, int(RATE * _SECONDS[number % len(_SECONDS)]))
        soundfile.write(folder / f"{number}.wav", samples, RATE)
        return f"{number}.wav"
    blotches = Image.fromarray(chance.randint(0, 256, (4, 4, 3), np.uint8))
    blotches.resize(_SIZES[number % len(_SIZES)]).save(folder / f"{number}.png")
    return f"{number}.png"


def mixed_rows(folder: Path, media: tuple[str, ...], count: int, most: int = 2) -> list[dict[str, Any]]:
    """In turn: one file, text alone, two files around some text, and text alone. Paths are relative to the folder."""
    rows = []
    for number, row in enumerate(tiny.rows(count)):
        files = [media[(number // 4 + at) % len(media)] for at in range((1, 0, most, 0)[number % 4])]
        parts = [{"type": kind, "path": _file(kind, 2 * number + at, folder)} for at, kind in enumerate(files)]
        parts.insert(min(1, len(parts)), {"type": "text", "text": f"{number}. {row['prompt']}"})
        answer = {"role": "assistant", "content": [{"type": "text", "text": row["response"]}]}
        rows.append({"messages": [{"role": "user", "content": parts}, answer]})
    return rows


def stock_inputs(processor: Any, messages: list[dict[str, Any]], folder: Path, as_prompt: bool = False) -> Any:
    def opened(part: dict[str, Any]) -> dict[str, Any]:
        if part["type"] == "audio":
            return {"type": "audio", "audio": soundfile.read(folder / part["path"], dtype="float32")[0]}
        return {"type": "image", "image": Image.open(folder / part["path"])} if "path" in part else part

    chat = [message | {"content": list(map(opened, message["content"]))} for message in messages]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(chat, add_generation_prompt=as_prompt, **options)


def stock_losses(model: Any, processor: Any, messages: list[dict[str, Any]], folder: Path) -> torch.Tensor:
    """For each token of the last answer."""
    inputs = stock_inputs(processor, messages, folder)
    start = stock_inputs(processor, messages[:-1], folder, as_prompt=True)["input_ids"].shape[1]
    logits = model(**inputs, use_cache=False).logits[0, start - 1 : -1]
    return functional.cross_entropy(logits.float(), inputs["input_ids"][0, start:], reduction="none")
