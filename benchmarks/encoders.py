"""Real encoders through `launch`, on one rank and on two under FSDP, against transformers and sentence-transformers."""

import argparse
import json
import random
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    get_cosine_schedule_with_warmup,
)

from benchmarks.common import launch, read_lines
from launcher import shipped
from launcher.check.tiny import write_jsonl

Rows = list[dict[str, Any]]
Reference = tuple[Any, Callable[[Rows], torch.Tensor]]
"""The stock model, and its loss on a step's rows."""
BATCH, STEPS, HELD_OUT = 8, 20, 48
PLACES = ["here", "to go"]


def orders() -> Rows:
    """The shipped café orders, each kind of order once."""
    by_answer = {row["response"]: row for row in read_lines(Path(shipped.data_path("shipped:cafe_orders.jsonl")))}
    rows = [row | json.loads(answer) for answer, row in by_answer.items()]
    random.Random(0).shuffle(rows)
    return rows


def ticket(order: dict[str, Any]) -> str:
    return f"{order['count']} x {order['drink']}, size {order['size'][0].upper()}, {'out' if order['to_go'] else 'in'}"


def classifier(name: str) -> Reference:
    torch.manual_seed(0)  # the run draws its new head from the same seed
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(name, num_labels=2),
        AutoTokenizer.from_pretrained(name),
    )

    def loss(rows: Rows) -> torch.Tensor:
        batch = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
        return model(**batch, labels=torch.tensor([PLACES.index(row["label"]) for row in rows])).loss

    return model, loss


def writer(name: str) -> Reference:
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)

    def loss(rows: Rows) -> torch.Tensor:
        prompts, responses = ([row[part] for row in rows] for part in ("prompt", "response"))
        batch = tokenizer(prompts, text_target=responses, padding=True, return_tensors="pt")
        return model(**batch | {"labels": batch["labels"].masked_fill(batch["labels"] == 0, -100)}).loss

    return model, loss


def embedder(name: str) -> Reference:
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model = SentenceTransformer(name, device="cpu")
    ranking = MultipleNegativesRankingLoss(model)
    return model, lambda rows: ranking(
        [model.preprocess([row[part] for row in rows]) for part in ("anchor", "positive")], None
    )


# The model, the objective, the learning rate, the reference, a row from an order, and the held-out metric.
CASES: dict[str, tuple[Any, ...]] = {
    "distilbert": (
        "distilbert/distilbert-base-uncased",
        "classify",
        5e-5,
        classifier,
        lambda o: {"text": o["prompt"], "label": PLACES[o["to_go"]]},
        "accuracy",
    ),
    "t5": (
        "google-t5/t5-small",
        "sft",
        3e-4,
        writer,
        lambda o: {"prompt": o["prompt"], "response": ticket(o)},
        "token_accuracy",
    ),
    "minilm": (
        "sentence-transformers/all-MiniLM-L6-v2",
        "embed",
        5e-5,
        embedder,
        lambda o: {"anchor": o["prompt"], "positive": ticket(o)},
        "recall_at_1",
    ),
}


def stock_losses(reference: Reference, rows: Rows, lr: float) -> list[float]:
    model, loss_of = reference
    optimizer = torch.optim.AdamW(model.eval().parameters(), lr=lr, weight_decay=0)
    schedule, losses = get_cosine_schedule_with_warmup(optimizer, 0, STEPS), []
    for step in range(STEPS):
        (loss := loss_of(rows[step * BATCH : (step + 1) * BATCH])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def compare(case: str, folder: Path) -> None:
    name, objective, lr, reference, row_of, metric = CASES[case]
    rows = list(map(row_of, orders()))
    train, held_out = rows[HELD_OUT : HELD_OUT + BATCH * STEPS], rows[:HELD_OUT]
    job = [f"model.name={name}", f"objective={objective}", "method=full", f"train.lr={lr}", "train.shuffle=false"]
    job += [
        f"data.path={write_jsonl(folder / f'{case}.jsonl', train)}",
        f"eval.path={write_jsonl(folder / f'{case}-eval.jsonl', held_out)}",
    ]
    expected = stock_losses(reference(name), train, lr)
    for ranks, strategy in ((1, "single"), (2, "fsdp")):
        run = folder / f"{case}-{strategy}"
        told = launch(
            *job, "hardware=cpu", f"hardware.devices_per_node={ranks}", f"strategy={strategy}", f"output_dir={run}"
        )
        gap = max(
            abs(line["loss"] - loss) for line, loss in zip(read_lines(run / "metrics.jsonl"), expected, strict=True)
        )
        print(
            f"{name}, {strategy}: losses within {gap:.1g}; the proof's {re.findall('mean gap [^)]+', told)[0]}",
            flush=True,
        )
    after = json.loads(launch("eval", folder / f"{case}-single", "--compare", "--json"))
    print(
        "  held out:",
        *(f"{each} {after['before'][f'eval_{each}']:.3f} to {after[f'eval_{each}']:.3f};" for each in ("loss", metric)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    with tempfile.TemporaryDirectory() as scratch:
        for case in parser.parse_args().cases:
            compare(case, Path(scratch))


if __name__ == "__main__":
    main()
