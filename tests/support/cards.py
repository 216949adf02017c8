"""Using a result as its reader would: by the lines of its card, in stock libraries."""

import contextlib
import json
import re
from pathlib import Path

import torch

from support.commands import call


def card_code(folder):
    return re.search(r"```python\n(.*?)```", Path(folder, "README.md").read_text(), re.DOTALL)[1]


def loaded(folder):
    """The model and the tokenizer."""
    code, names = card_code(folder), {}
    with contextlib.chdir(folder):
        exec(code, names)
    for module in names["model"].modules():
        if type(module).__name__ == "Linear4bit":
            module.train()  # or bitsandbytes repacks its weights for inference on some CPUs
    return names["model"], names["tokenizer"]


def examples(*data):
    """The tokens that `launch data` shows, as arguments of a stock model."""
    lines = map(json.loads, call("data", *data, "eval.size=0", "--json").out.splitlines())
    return [{key: torch.tensor([line[key]]) for key in ("input_ids", "labels")} for line in lines]


@torch.no_grad()
def token_loss(model, batches):
    counts = [int((each["labels"][0, 1:] != -100).sum()) for each in batches]
    return sum(model(**each).loss.item() * count for each, count in zip(batches, counts, strict=True)) / sum(counts)
