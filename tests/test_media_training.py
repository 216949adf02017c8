"""Rows with images, with recordings and with neither give plain PyTorch's curve, on any layout."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForMultimodalLM, AutoProcessor

from benchmarks import media_models, media_rows
from launcher.check import tiny
from launcher.check.batch import run_together
from launcher.terminal import printable

from support.commands import call, curve, launch, metrics, read_json, refused, write_only
from support.media import fine_tuned, losses, multimodal, planned
from support.sweep import IS_SWEEP

pytestmark = pytest.mark.slow
TWO, TOWERS = "hardware=2cpu", "model.train_towers=true"
LAYOUTS = {
    "smolvlm": [
        f"method=full {TOWERS}",
        f"method=full {TOWERS} {TWO} strategy=ddp",
        f"method=full {TOWERS} {TWO} strategy=fsdp memory.activation_checkpointing=true",
        f"method=lora {TOWERS} {TWO} strategy=zero3",
    ],
    "paddleocr_vl": [f"method=lora {TWO} strategy=zero2"],
    "gemma3": [f"method=full {TWO} strategy=zero3"],
    "qwen2_audio": [f"method=lora {TOWERS} {TWO} strategy=zero2"],
}
if IS_SWEEP:
    for name in media_models.MODELS.keys() - {"mllama", "paddleocr_vl"}:
        LAYOUTS[name] = [*LAYOUTS.get(name, ()), f"method=full {TOWERS} {TWO} strategy=zero3"]
        LAYOUTS[name].append(f"method=lora {TOWERS} {TWO} strategy=fsdp memory.tiled_mlp=true")
    LAYOUTS["smolvlm"] += [
        "method=lora memory.packing=false memory.chunked_loss=false",
        f"method=lora {TWO} strategy=zero1",
        f"method=full {TOWERS} hardware.devices_per_node=4 strategy=hsdp",
        f"method=full {TOWERS} {TWO} strategy=zero3 offload=all memory.activation_offload=true",
    ]
IN_EVERY_RUN = list(LAYOUTS)[:4]


def trained(once, name):
    """The folder that holds its runs, each under its number."""
    names = IN_EVERY_RUN if name in IN_EVERY_RUN else [name]

    def make(folder):
        cases = [(each, number, setting) for each in names for number, setting in enumerate(LAYOUTS[each])]
        run_together(
            [planned(multimodal(once, each), folder / each / str(at), *keys.split()) for each, at, keys in cases]
        )

    multimodal(once, name)
    return once(f"media-runs-{names[0]}", make) / name


@pytest.mark.parametrize(
    ("name", "number"), [(name, at) for name in sorted(LAYOUTS) for at in range(len(LAYOUTS[name]))]
)
def test_the_curve_is_plain_pytorchs_and_the_result_is_proved(once, name, number):
    run, setting = trained(once, name) / str(number), LAYOUTS[name][number]
    _, expected = fine_tuned(multimodal(once, name), lora="lora" in setting, towers=TOWERS in setting)
    assert curve(run) == pytest.approx(curve(expected), abs=2e-4, rel=1e-4)
    assert "and on a prompt with a made-up" in (run / "model/README.md").read_text()
    # An image's tokens see each other in these two, which packed attention does not do.
    assert read_json(run / "plan.json")["packing"] == (name not in ("gemma3", "gemma4") and "packing" not in setting)


def test_a_tower_that_is_called_once_for_each_image_is_not_sharded(once):
    told = refused(*multimodal(once, "paddleocr_vl").arguments, TWO, "strategy=fsdp")
    assert "cannot shard this model: it calls its tower once for each image" in told


def test_every_adapter_in_a_tower_has_learnt(once):
    saved = load_file(trained(once, "smolvlm") / "3/model/adapter_model.safetensors")
    in_towers = [each for name, each in saved.items() if "lora_B" in name and "text_model" not in name]
    assert len(in_towers) == 2 * 6 + 1  # two blocks, and the projector
    assert all(each.abs().max() > 1e-3 for each in in_towers)


def test_a_frozen_tower_is_exported_as_it_was(once):
    world, result = multimodal(once, "gemma3"), trained(once, "gemma3") / "0/model"
    before, after = (load_file(each / "model.safetensors") for each in (world.model, result))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if "language_model" in name}


def test_sample_export_and_eval_take_images(once):
    world = multimodal(once, "smolvlm")
    run = shutil.copytree(trained(once, "smolvlm") / "3", "run")
    call("export", run, "--out", "merged")
    model, processor = AutoModelForMultimodalLM.from_pretrained("merged"), AutoProcessor.from_pretrained("merged")
    rows = [json.loads(line)["messages"] for line in (world.folder / "eval.jsonl").read_text().splitlines()]

    def answer(messages):
        inputs = media_rows.stock_inputs(processor, messages[:1], world.folder, as_prompt=True)
        made = model.generate(**inputs, max_new_tokens=6, do_sample=False)
        return processor.decode(made[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    picture, question = rows[0][0]["content"]
    said = call("sample", run, question["text"], "--image", world.folder / picture["path"], "--max-tokens", 6).out
    assert said.strip() == printable(answer(rows[0])).strip() != ""

    scoring = [f"eval.path={world.folder / 'eval.jsonl'}", "eval.size=auto", "eval.score=exact", "eval.max_tokens=6"]
    launch("eval", run, *scoring, "strategy=fsdp")
    (found,) = read_json("run/evaluation.json")
    expected = torch.cat([losses(world, model, each) for each in rows]).mean().item()
    assert found["metrics"]["eval_loss"] == pytest.approx(expected, abs=1e-4)
    assert [each["answer"] for each in found["answers"]] == list(map(answer, rows))


def test_a_resume_goes_on_elsewhere_and_stops_at_a_changed_image(once):
    world, unbroken = multimodal(once, "smolvlm"), trained(once, "smolvlm") / "2"
    run = shutil.copytree(unbroken, Path("run"))
    shutil.rmtree(run / "model")
    shutil.rmtree(run / "checkpoints/step-6")
    (run / "status.json").write_text(json.dumps(read_json(run / "status.json") | {"state": "stopped"}))
    moved = shutil.copytree(world.folder, Path("moved"), ignore=shutil.ignore_patterns("model", "cache"))
    elsewhere = ["data.path=moved/rows.jsonl", "data.media_dir=moved", "hardware=cpu", "strategy=single"]

    write_only("resume", run, *elsewhere)
    original = (moved / "8.png").read_bytes()
    Image.open(moved / "8.png").rotate(180).save(moved / "8.png")
    told = refused("resume", run)
    assert "the training data is not what the run has trained on" in told
    assert f"example 4 is the first with another image, {moved.absolute() / '8.png'}" in " ".join(told.split())

    (moved / "8.png").write_bytes(original)
    write_only("resume", run)
    run_together([run])
    assert curve(run) == pytest.approx(curve(unbroken), abs=1e-4)


def test_an_image_that_changes_in_mid_run_saves_and_stops_every_rank(once):
    world = multimodal(once, "smolvlm")
    copy = shutil.copytree(world.folder, Path("copy"), ignore=shutil.ignore_patterns("model", "cache"))
    rows = tiny.write_jsonl(copy / "rows.jsonl", [*world.rows[:5], *world.rows[:5], *world.rows[8:]])
    run = planned(world, Path("run"), f"data.path={rows}", "data.media_dir=copy", TWO, "strategy=ddp")
    (copy / "16.png").unlink()
    run_together([run])
    told = (run / "error.txt").read_text()
    assert f"the image {copy.absolute() / '16.png'} is missing" in told
    assert "Step 2 is saved" in told
    (run / "error.txt").unlink()
    assert len(metrics(run)) == 2
