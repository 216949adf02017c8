"""Planning with towers: their memory, a limit on an image's tokens, and what is refused."""

import json
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image
from transformers import AutoProcessor

from launcher.check import tiny
from launcher.check.batch import PEAK_FILE, run_together
from launcher.models.processor import write_processor
from launcher.spec.compose import compose

from support.commands import call, plan, read_json, refused
from support.media import multimodal, planned, stock
from support.sweep import in_sweep


@pytest.fixture
def seeing(once):
    return multimodal(once, "smolvlm")


def with_large_images(world, edge=192):
    """A copy whose processor makes up to 37 tiles of an image."""
    model = shutil.copytree(world.model, Path("large").absolute())
    settings = read_json(model / "processor_config.json")
    settings["image_processor"]["size"]["longest_edge"] = edge
    (model / "processor_config.json").write_text(json.dumps(settings))
    return f"model.name={model}"


@pytest.mark.slow
@pytest.mark.parametrize("towers", ["true", in_sweep("false")])
def test_the_peak_is_as_planned(seeing, towers):
    Image.new("RGB", (64, 64), "red").save("square.png")
    rows = tiny.write_jsonl(Path("rows.jsonl"), [{"prompt": "?", "response": "!", "image": "square.png"}] * 2)
    settings = [with_large_images(seeing), f"data.path={rows}", "data.media_dir=.", f"model.train_towers={towers}"]
    run = planned(seeing, Path("run"), *settings, "train.steps=1", "method=full")
    run_together([run], measure_peaks=True)
    made = read_json(run / "plan.json")
    pixels = made["data"]["media_survey"]["largest"]["input_bytes"]  # NumPy allocates them, where torch cannot see it
    assert made["ranks"][0]["peak_bytes"] == pytest.approx(read_json(run / PEAK_FILE) + pixels, rel=0.1)


def test_smaller_images_are_offered_where_the_largest_is_what_does_not_fit(seeing):
    card = ["hardware=1gpu", "hardware.gpu_model=a100_40gb", "offload=none", "method=full", "model.train_towers=true"]
    arguments = [*seeing.basics, f"data.path={seeing.folder / 'rows.jsonl'}", with_large_images(seeing), *card]
    arguments += ["memory.activation_checkpointing=false", "memory.tiled_mlp=false", "memory.micro_batch_tokens=1"]
    rank = plan(*arguments)["ranks"][0]
    lacking = rank["capacity_bytes"] - rank["peak_bytes"] - rank["headroom_bytes"] + rank["parts"]["activations"] // 3
    arguments.append(f"hardware.gpu_used_gib={lacking / 2**30}")
    (offered,) = re.findall(r"data.max_image_tokens=\d+", refused("plan", *arguments))
    assert plan(*arguments, offered)["data"]["media_survey"]["most_tokens"] <= int(offered.partition("=")[2])


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("smolvlm", 40),
        ("paddleocr_vl", 12),
        in_sweep("gemma4", 100),
        in_sweep("internvl", 16),
        in_sweep("qwen3_vl", 12),
        in_sweep("mistral3", 20),
    ],
)
def test_a_limit_on_image_tokens_is_in_the_processor_that_is_handed_over(once, name, limit):
    world, result = multimodal(once, name), Path("result")
    shutil.copytree(world.model, result)
    write_processor(compose([*world.basics, "model.media=image", f"data.max_image_tokens={limit}"]), result)

    def tokens(processor):
        made = (
            processor(text=processor.image_token, images=[Image.new("RGB", size)], add_special_tokens=False)
            for size in [(900, 900), (900, 600), (300, 900)]
        )
        return max(len(each["input_ids"][0]) for each in made)

    assert limit / 2 < tokens(AutoProcessor.from_pretrained(result)) <= limit < tokens(world.processor)


def test_what_cannot_be_done_with_towers_is_refused(once, seeing, world):
    assert "cannot be met: the processor of" in refused(
        "data", *multimodal(once, "llava").arguments, "data.max_image_tokens=8"
    )
    assert "must be on one device" in refused("plan", *seeing.arguments, "hardware=2cpu", "parallel.context=2")
    towers = "model.train_towers=true"
    assert "names no layer of a tower" in refused("plan", *seeing.arguments, towers, "lora.targets=up_proj")
    assert "no row is known to have an image" in refused("plan", *seeing.arguments, towers, world.basics[1])
    assert "has no such tower" in refused("plan", *world.basics, "hardware=cpu", "model.media=image")
    other = f"reference={multimodal(once, 'gemma3').model}"
    assert "does not take image as the model does" in refused("prepare", *seeing.arguments, "kl.beta=0.1", other)


def test_a_plan_counts_the_tower_only_where_the_rows_have_images(seeing, world):
    with_images, text_only = (plan(*seeing.arguments, data) for data in (seeing.arguments[3], world.basics[1]))
    tower = sum(
        each.numel() for name, each in stock(seeing).named_parameters() if "vision_model" in name or "connector" in name
    )
    assert with_images["model"]["parameters"] - text_only["model"]["parameters"] == tower
    assert "9 images" in call("plan", *seeing.arguments).out
