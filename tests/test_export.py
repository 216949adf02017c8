"""An export is the base's own folder with the trained tensors replaced, and an upload has nothing else."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from launcher.check import reference, tiny
from launcher.results import shards

from support import hub
from support.cards import loaded
from support.commands import ROOT, call, execute, launch, metrics, read_json, refused, write_only
from support.models import on, save_multimodal, train_all

pytestmark = pytest.mark.slow

UNKNOWN = {"mtp.fc.weight": torch.ones(4, 4), "mtp.embed_tokens.weight": torch.ones(259, 32)}
SMALL_FILES = {"tokenizer.model": b"\x00pieces", "LICENSE": b"terms", "notes.txt": b"mine"}
STALE = ("consolidated.safetensors", "training_args.bin", ".env", "train.csv")


@pytest.fixture(scope="module")
def runs(once, world):
    """`plain` has a base as transformers 4 wrote it, with things in it that we know nothing of."""

    def make(folder):
        base = shutil.copytree(world.model, folder / "base")
        config = read_json(base / "config.json") | {"rope_theta": 5e5, "num_nextn_predict_layers": 1, "novel": [1]}
        del config["rope_parameters"]
        (base / "config.json").write_text(json.dumps(config))
        names = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<s>",
            "eos_token": "</s>",
            "pad_token": "<pad>",
        }
        (base / "tokenizer_config.json").write_text(json.dumps(names))
        (base / "generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": 2}')
        save_file(load_file(world.model / "model.safetensors") | UNKNOWN, base / "model.safetensors", {"format": "pt"})
        for name, content in (SMALL_FILES | dict.fromkeys(STALE, b"x")).items():
            (base / name).write_bytes(content)
        save_multimodal(folder / "qwen3_5", "qwen3_5")
        job = [*world.arguments, "train.steps=2", *on("single")]
        new_tokens = ["model.chat_template=chatml", "model.add_tokens=<|im_start|>,<|im_end|>"]
        cases = {
            "plain": [*job, f"model.name={base}", "lora.targets=q_proj"],
            "tokens": [*job, f"model.name={base}", *new_tokens],
            "saved-by-5": [*job, "model.config.rope_theta=500000", *new_tokens],
            "multimodal": [*job, f"model.name={folder / 'qwen3_5'}"],
        }
        train_all(folder, cases)

    return once("export", make)


def test_an_export_keeps_all_that_training_did_not_change(runs):
    call("export", runs / "plain", "--out", "merged")
    base, weights = load_file(runs / "base/model.safetensors"), load_file("merged/model.safetensors")
    assert weights.keys() == base.keys()
    assert {name.split(".")[-2] for name in base if not torch.equal(weights[name], base[name])} == {"q_proj"}
    assert read_json("merged/config.json") == read_json(runs / "base/config.json")
    for name in (*SMALL_FILES, "tokenizer.json", "tokenizer_config.json"):
        assert Path("merged", name).read_bytes() == (runs / "base" / name).read_bytes()
    assert read_json("merged/generation_config.json") == read_json(runs / "base/generation_config.json")
    assert not [name for name in STALE if Path("merged", name).exists()]


def test_new_tokens_reach_every_file_that_lists_tokens(runs):
    call("export", runs / "tokens", "--out", "merged")
    assert read_json("merged/added_tokens.json") == {"<|im_start|>": 259, "<|im_end|>": 260}
    config = read_json("merged/config.json")
    assert (config["vocab_size"], config["eos_token_id"]) == (261, 260)
    assert read_json("merged/generation_config.json")["eos_token_id"] == [260, 2]
    assert len(load_file("merged/model.safetensors")["mtp.embed_tokens.weight"]) == 261
    tokenizer = AutoTokenizer.from_pretrained("merged")
    assert (tokenizer.eos_token_id, "<|im_start|>" in tokenizer.chat_template) == (260, True)


def test_what_transformers_5_saved_is_spelled_for_version_4_too(runs):
    """`benchmarks/other_programs.py` loads such exports in it."""
    call("export", runs / "saved-by-5", "--out", "merged")
    config, tokenizer = read_json("merged/config.json"), read_json("merged/tokenizer_config.json")
    assert config["rope_theta"] == AutoConfig.from_pretrained("merged").rope_parameters["rope_theta"] == 5e5
    assert tokenizer["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert not isinstance(tokenizer.get("extra_special_tokens"), list)


def test_an_export_in_several_shards_is_the_same_model(runs, world, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 20_000)
    call("export", runs / "plain", "--out", "merged")
    assert len(set(read_json("merged/model.safetensors.index.json")["weight_map"].values())) > 3
    loss = reference.load(Path("merged"))(**reference.padded(tiny.tokenizer(), world.held_out)).loss.item()
    assert loss == pytest.approx(metrics(runs / "plain")[-1]["eval_loss"], abs=1e-4)


def test_a_head_that_the_files_hold_apart_stays_apart_whatever_the_config_says(world):
    shutil.copytree(world.model, "base")
    Path("base/config.json").write_text(json.dumps(read_json("base/config.json") | {"tie_word_embeddings": True}))
    train_all(Path.cwd(), {"run": [*world.arguments, "model.name=base", "method=full", "train.steps=2", *on("single")]})
    loss = reference.load(Path("run/model"))(**reference.padded(tiny.tokenizer(), world.held_out)).loss.item()
    assert loss == pytest.approx(metrics("run")[-1]["eval_loss"], abs=1e-4)
    assert read_json("run/model/config.json")["tie_word_embeddings"] is False


def test_a_multimodal_models_adapter_has_the_whole_models_names(runs, world):
    """vLLM looks for them there. The text-only class must then fail, and not run the bare base."""
    result, batch = runs / "multimodal/model", reference.padded(tiny.tokenizer(), world.held_out)
    keys = load_file(result / "adapter_model.safetensors")
    assert all(key.startswith("base_model.model.model.language_model.layers.") for key in keys)
    trained = metrics(runs / "multimodal")[-1]["eval_loss"]
    assert loaded(result)[0](**batch).loss.item() == pytest.approx(trained, abs=1e-4)
    with pytest.raises(ValueError, match="not found"):
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(runs / "qwen3_5"), result)
    job = [
        *world.arguments,
        f"model.name={runs / 'qwen3_5'}",
        f"model.adapter={result}",
        "train.steps=1",
        *on("single"),
    ]
    train_all(Path.cwd(), {"next": job})
    assert metrics("next")[0]["eval_loss_before"] == pytest.approx(trained, abs=1e-4)


@pytest.mark.sweep
def test_families_with_two_classes_or_several_ropes_are_proved():
    counts = execute(
        sys.executable, "-m", "benchmarks.results", "llama4", "mllama", "gemma4_text", "--jobs=1", cwd=ROOT
    )
    assert counts.out.split()[-2:] == ["3", "Proved"], counts.err


@pytest.mark.sweep
def test_a_multimodal_models_score_head_is_trained_and_proved():
    command = ["-m", "benchmarks.results", "gemma3", "qwen3_5", "--jobs=1", "--set", "objective=reward"]
    assert execute(sys.executable, *command, cwd=ROOT).out.split()[-2:] == ["2", "Proved"]


def test_a_cache_without_the_processor_is_refused_before_training(runs, world, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub").absolute()))
    repository = Path("hub/models--me--seeing")
    shutil.copytree(runs / "qwen3_5", repository / "snapshots" / ("1" * 40), ignore=shutil.ignore_patterns("prepro*"))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("1" * 40)
    assert "no processor files" in refused(*world.basics, "model.name=me/seeing", "hardware=cpu")
    (absent := repository / ".no_exist" / ("1" * 40)).mkdir(parents=True)  # as the hub's client notes a 404
    (absent / "preprocessor_config.json").touch()
    write_only(*world.basics, "model.name=me/seeing", "hardware=cpu")


@pytest.fixture
def on_hub(tmp_path):
    """A stand-in for the hub, and `launch` pointed at it."""
    with hub.serving(token := "hf_" + "t0ken" * 7) as stand_in:
        settings = {"HF_ENDPOINT": stand_in.url, "HF_TOKEN": token, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
        environment = os.environ | settings | {"HF_HOME": str(tmp_path / "home"), "NO_PROXY": "127.0.0.1"}
        stand_in.token = token
        yield stand_in, lambda *arguments, **options: launch(*arguments, env=environment, **options)


@pytest.mark.cold
def test_a_push_is_private_and_has_only_what_was_written_for_it(runs, on_hub, tmp_path):
    stand_in, launch_here = on_hub
    shutil.copytree(runs / "plain", "run")
    stand_in.private["me/open"] = False
    assert "exists and is public" in launch_here("export", "run", "--push", "me/open", expect=2).err

    call("export", "run", "--dtype", "fp16")
    earlier = Path("run/exports/step-2")
    for name in (".env", "customers.csv", "README.md"):
        (earlier / name).write_text("mine")
    told = launch_here("export", "run", "--push", "me/tea").text
    assert stand_in.private["me/tea"] is True
    assert (earlier / "README.md").read_text() == "mine" and list(earlier.parent.iterdir()) == [earlier]
    call("export", "run", "--out", "expected")
    expected = {file.name: file.read_bytes() for file in Path("expected").iterdir() if file.name != "notes.txt"}
    assert stand_in.files["me/tea"] == expected
    assert "Not uploaded, as they only lay in the base's folder: notes.txt" in told

    card = stand_in.files["me/tea"]["README.md"].decode()
    assert "train.jsonl" in card and "lr: 0.005" in card and "eval_loss" in card and str(runs.parent) not in card
    assert stand_in.token not in told
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and stand_in.token.encode() in file.read_bytes()]


@pytest.mark.cold
@pytest.mark.sweep
def test_a_push_replaces_another_model_only_when_told_to(runs, on_hub):
    stand_in, launch_here = on_hub
    theirs = ["model-00001-of-00002.safetensors", "adapter_config.json", "chat_template.jinja", "README.md", "logo.png"]
    stand_in.files["me/tea"], stand_in.private["me/tea"] = dict.fromkeys(theirs, b"theirs"), True
    push = ["export", shutil.copytree(runs / "plain", "run"), "--push", "me/tea"]
    assert "add --replace" in launch_here(*push, expect=2).err
    assert list(stand_in.files["me/tea"]) == theirs
    launch_here(*push, "--replace")
    assert [name for name, content in stand_in.files["me/tea"].items() if content == b"theirs"] == ["logo.png"]
    launch_here(*push)  # its own earlier upload


def test_a_url_is_no_place_to_write_to(runs, world):
    for key in ("output_dir", "hardware.runs_dir", "hardware.cache_dir"):
        assert "is a URL" in refused(*world.basics, f"{key}=s3://bucket/run")
    assert "is a URL" in refused("plan", *world.basics, "--out", "gs://bucket/run")
    for command in ("export", "report"):
        assert "is a URL" in refused(command, runs / "plain", "--out", "s3://bucket/model")
    assert list(Path().iterdir()) == []
