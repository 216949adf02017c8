"""The part of `benchmarks.architectures` that has images and audio: mixed rows, from their files to the gradients."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForMultimodalLM, AutoProcessor

from benchmarks import media_models, media_rows
from launcher.check import tiny
from launcher.data.media.collating import MediaCollator
from launcher.models.blocks import find_blocks
from launcher.models.loading.place import Placement
from launcher.plan.workload import Pass
from launcher.spec.schema import Spec
from launcher.tasks import kind_of
from launcher.tasks.causal_lm.build import build_language_model, mapped_loader

ROWS = 7


def save(name: str, folder: Path) -> list[dict[str, Any]]:
    media_models.save(name, folder / "model")
    rows = media_rows.mixed_rows(
        folder, media_models.MODELS[name][1], ROWS, most=1 if name == "glmasr" else 2
    )  # it takes no more
    tiny.write_jsonl(folder / "rows.jsonl", rows)
    return rows


def stock_pass(rows: list[dict[str, Any]], folder: Path) -> tuple[float, dict[str, torch.Tensor]]:
    processor = AutoProcessor.from_pretrained(folder / "model")
    model = AutoModelForMultimodalLM.from_pretrained(folder / "model", attn_implementation="eager").eval()
    model.requires_grad_(True)
    loss = torch.cat([media_rows.stock_losses(model, processor, row["messages"], folder) for row in rows]).sum()
    loss.backward()
    return loss.item(), {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def own_pass(folder: Path, changes: dict[str, Any]) -> tuple[float, dict[str, torch.Tensor], str]:
    """All rows in one micro-batch, with the towers trained."""
    keys = {"model.name": str(folder / "model"), "data.path": str(folder / "rows.jsonl"), "eval.size": 0}
    keys |= {"hardware.cache_dir": str(folder / "cache"), "train.global_batch_size": ROWS, "train.steps": 1}
    spec = Spec().replace(keys | {"model.train_towers": True} | changes)
    kind = kind_of(spec)
    prepared = kind.prepare(spec)
    spec = kind.with_data(spec, prepared)
    workload: Any = kind.facts(spec, prepared).workload(spec, "fp32")
    workload.trace(Pass(2 * workload.longest, on_masters=False))
    if not workload.traceable:
        raise RuntimeError(workload.warnings[-1])
    load = mapped_loader(spec, torch.float32)
    model = build_language_model(spec, load, 0, workload.packing, workload.chunked_loss, weights=True)
    placement = Placement(torch.device("cpu"), torch.float32, torch.float32)
    placement.apply(model, list(find_blocks(model).values()), lambda *_: None)
    collator = MediaCollator(workload.processing, model.policy, workload.packing)
    batch = collator([example.sequences[0] for example in prepared.corpus.train])
    loss = model.train().sums(spec.chosen_objective, batch)["loss"]
    loss.backward()
    path = "Packed" if workload.packing else "Padded"
    gradients = {name: each.grad for name, each in model.policy.named_parameters() if each.grad is not None}
    return loss.item(), gradients, path + (", chunked loss" if workload.chunked_loss else ", full logits")
