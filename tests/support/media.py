"""Tiny multimodal models with their rows, and plain PyTorch training on those, one row at a time."""

import importlib.util
import json
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForMultimodalLM, AutoProcessor

from benchmarks import media_models, media_rows
from launcher.check import reference, tiny

from support.commands import write_only

WITH_PILLOW_ALONE = ("smolvlm", "llava", "llava_next", "paddleocr_vl", "gemma3", "qwen2_audio", "glmasr")


def multimodal(once, name):
    """The second step has one row with a file, and the third one row in all. So ranks go without."""
    if name not in WITH_PILLOW_ALONE and not importlib.util.find_spec("torchvision"):
        pytest.skip(f"the processor of {name} needs torchvision")

    def make(folder):
        media_models.save(name, folder / "model")
        rows = media_rows.mixed_rows(folder, media_models.MODELS[name][1], 16, most=1 if name == "glmasr" else 2)
        tiny.write_jsonl(folder / "rows.jsonl", [rows[at] for at in (0, 1, 2, 4, 6, 3, 5, 7, 8, 9, 10)])
        tiny.write_jsonl(folder / "eval.jsonl", rows[12:15])

    folder = once(f"multimodal-{name}", make)
    basics = [f"model.name={folder / 'model'}", f"hardware.cache_dir={folder / 'cache'}", f"data.media_dir={folder}"]
    return SimpleNamespace(
        folder=folder,
        model=folder / "model",
        rows=[json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()],
        basics=basics,
        arguments=[*basics, f"data.path={folder / 'rows.jsonl'}", "hardware=cpu", *reference.SETTINGS],
        processor=AutoProcessor.from_pretrained(folder / "model"),
    )


def planned(world, folder, *settings):
    """A folder for `run_together`."""
    write_only(*world.arguments, "eval.size=0", "memory.micro_batch_tokens=160", *settings, f"output_dir={folder}")
    return folder


def stock(world, lora=False, towers=False):
    model = AutoModelForMultimodalLM.from_pretrained(world.model, attn_implementation="eager").eval()
    text = {*model.get_decoder().modules(), model.lm_head}
    trained = {name: module for name, module in model.named_modules() if towers or module in text}
    if lora:
        linear = [name for name, each in trained.items() if type(each) is torch.nn.Linear and name != "lm_head"]
        torch.manual_seed(0)
        return get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules=linear)).eval()
    model.requires_grad_(False)
    for module in trained.values():
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(True)
    return model


def losses(world, model, messages):
    return media_rows.stock_losses(model, world.processor, messages, world.folder)


def fine_tuned(world, **how):
    model = stock(world, **how)

    def loss(index):
        mean = torch.cat(
            [losses(world, model, row["messages"]) for row in reference.step_rows(world.rows, index)]
        ).mean()
        # The launcher's optimizer goes on with a weight that a step does not reach, as ZeRO's must.
        return mean + 0 * sum(each.sum() for each in model.parameters() if each.requires_grad)

    return model, reference.train(model, loss)
