"""Composing recipes, hardware and overrides, and refusing what cannot be meant."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.errors import Refusal
from launcher.spec import library
from launcher.spec.compose import compose, compose_stages
from launcher.spec.dump import key_reference, recipe_text
from launcher.spec.keys import all_keys

from support.commands import ROOT, call, launch, refused
from support.sweep import IS_SWEEP

MISTAKES = [
    ("num_processes", "3", "hardware.devices_per_node"),
    ("device_map", "auto", "hardware.gpu_ids"),
    ("model.device_map", "auto", "hardware.gpu_ids"),
    ("gradient_accumulation_steps", "4", "train.global_batch_size"),
    ("train.per_device_train_batch_size", "4", "train.global_batch_size"),
    ("main_process_port", "29500", "hardware.nodes"),
    ("fsdp_transformer_layer_cls_to_wrap", "Block", "strategy=fsdp"),
    ("use_reentrant", "true", "memory.activation_checkpointing"),
    ("deepspeed", "ds.json", "strategy=zero1"),
    ("learning_rate", "1e-4", "train.lr"),
    ("train.stpes", "3", "train.steps"),
    ("trian.lr", "0.1", "train.lr"),
    ("lr", "0.1", "train.lr"),
    ("train", "fast", "train.steps"),
    ("train.steps", "many", "train.steps takes a whole number"),
    ("train.steps", "1.5", "train.steps takes a whole number"),
    ("train.steps", "true", "train.steps takes a whole number"),
    ("train.lr", "nan", "train.lr takes a number above 0"),
    ("offload", "no", "offload takes auto, none, optimizer or all"),
    ("checkpoint.every", "500", "500steps"),
    ("lora.dora", "maybe", "lora.dora takes true or false"),
]


def recipe(text, name="mine", encoding="utf-8"):
    Path("recipes").mkdir(exist_ok=True)
    Path(f"recipes/{name}.yaml").write_bytes(text.encode(encoding))
    return f"recipe={name}"


@pytest.mark.parametrize(("key", "value", "advice"), MISTAKES)
def test_mistake_on_the_command_line_names_the_key_to_use(key, value, advice):
    assert advice in refused("recipe=quickstart", f"{key}={value}")


@pytest.mark.parametrize(("key", "value", "advice"), MISTAKES)
def test_mistake_in_a_recipe_names_its_line_and_the_key_to_use(key, value, advice):
    *sections, leaf = key.split(".")
    nested = "".join(f"{section}:\n  " for section in sections) + f"{leaf}: {value}\n"
    message = refused(recipe("defaults: [quickstart]\n" + nested))
    assert "mine.yaml, line " in message
    assert advice in message or (key == "trian.lr" and "Did you mean train" in message)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["list"],
        ["recipe=quickstart", "num_processes=3"],
        ["plan", "recipe=quickstart", "train.lr=x"],
        ["recipe=quickstart", "hardware=8gpu", "hardware.gpu_ids=1"],
    ],
)
def test_help_list_and_refusals_never_import_torch(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "launcher", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == (0 if len(arguments) == 1 else 2)
    assert "launcher.cli.main" in imported
    assert not imported & {"torch", "transformers", "datasets"}


def test_values_that_hydras_grammar_rejects():
    spec = compose(
        [
            "recipe=quickstart",
            "data.path=~/données (2)=${x}.csv",
            "data.split=train[:20%]",
            "+lora.targets=q_proj,v_proj",
        ]
    )
    assert spec.data.path == str(Path.home() / "données (2)=${x}.csv")
    assert (spec.data.split, spec.lora.targets) == ("train[:20%]", ("q_proj", "v_proj"))


def test_yaml_does_not_guess_types():
    spec = compose(
        [
            recipe(
                "model: {name: 007, revision: 1e3}\ndata: "
                "{path: a/b, prompt_field: no, response_field: 12:00:00}\ntrain: {lr: 1e-4}"
            )
        ]
    )
    assert (spec.model.name, spec.model.revision, spec.train.lr) == ("007", "1e3", 1e-4)
    assert (spec.data.prompt_field, spec.data.response_field) == ("no", "12:00:00")


def test_later_layer_wins_a_pair_and_one_layer_cannot_set_both():
    train = compose(["recipe=quickstart", "train.epochs=2", "train.global_batch_tokens=99"]).train
    assert (train.steps, train.epochs, train.global_batch_size, train.global_batch_tokens) == (None, 2, None, 99)
    assert "Keep one" in refused("recipe=quickstart", "train.epochs=2", "train.steps=3")
    assert "Keep one" in refused(recipe("model: {name: a}\ntrain: {steps: 1, epochs: 1}"))


def test_new_data_path_drops_what_described_the_old_one():
    mine = recipe("model: {name: a}\ndata: {path: a/b, config: c, prompt_field: q, response_field: r, max_length: 77}")
    data = compose([mine, "data.path=c/d"]).data
    assert (data.config, data.prompt_field, data.response_field, data.max_length) == (None, None, None, 77)
    assert compose([mine, "data.prompt_field=p"]).data.response_field == "r"


def test_users_recipe_wins_and_can_build_on_the_shipped_one():
    recipe("defaults: [quickstart]\ntrain: {steps: 7}", name="quickstart")
    spec = compose(["recipe=quickstart"])
    assert (spec.train.steps, spec.model.name) == (7, "HuggingFaceTB/SmolLM2-135M")
    assert compose([recipe("defaults: [_self_, lora_llama8b]\ntrain: {lr: 1}")]).train.lr == 2e-4


def test_interpolation_in_files(monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch/me")
    spec = compose([recipe("model: {name: '${oc.env:SCRATCH}/m'}\nlora: {r: 4, alpha: '${lora.r}'}")])
    assert (spec.model.name, spec.lora.alpha) == ("/scratch/me/m", 4.0)
    assert "line 2" in refused(recipe("model: {name: a}\nlora: {r: '${model.name}'}"))
    assert "NOT_SET" in refused(recipe("model: {name: '${oc.env:NOT_SET}'}"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_recipe_as_editors_save_it(encoding):
    assert compose([recipe("# Café\r\nmodel:\r\n  name: café\r\n", encoding=encoding)]).model.name == "café"


def test_choices_in_any_case_and_spaces_from_a_web_page():
    spec = compose([recipe("method: QLoRA\nmodel:\u00a0\n\u00a0\u00a0name:\u00a0a")])
    assert (spec.method, spec.model.name) == ("qlora", "a")


def test_output_in_an_ascii_locale():
    plain = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "turn caf? orders" in launch("list", env=plain).out
    Path("other.yml").write_text("base_model: org/café\ndatasets: [{path: a.jsonl}]", encoding="utf-8")
    assert "org/café" in launch("import", "other.yml", env=plain).out, "a printed recipe loses nothing"


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("model:\n\tname: a", "line 2: not valid YAML"),
        ("train: {lr: 1}\ntrain: {steps: 2}", "already set on line 1"),
        ("train: {lr: 1}\ntrain.lr: 2", "already set"),
        ("hardware: {nodes: 2}", "says nothing of hardware"),
        ("defaults: [mine]", "no recipe named 'mine'"),
        ("format: 2", "Upgrade launch"),
        ("- a\n- b", "key: value"),
        ("a: &a [*a]", "nested more than 24 deep"),
        ("#" * 300_000, "too large"),
        ("", "nothing says what to train"),
    ],
    ids=range(10),
)
def test_broken_recipe(text, told):
    assert told in refused(recipe(text))


def test_secrets_are_refused(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123456789abcdefghij")
    for argument in (
        "data.path=https://me:hunter2@example.org/a",
        "task.args.key=0123456789abcdefghij",
        "model.revision=hf_" + "a" * 34,
    ):
        message = refused("recipe=quickstart", argument)
        assert "token or password" in message
        assert argument.partition("=")[2] not in message


@settings(max_examples=40 if IS_SWEEP else 13)
@given(
    st.text(min_size=1).filter(lambda text: text.strip("'\"") not in ("", "null", "~")),
    st.sampled_from(sorted(library.available("recipe"))),
)
def test_resolved_recipe_composes_to_the_same_spec(text, name):
    stage = ["stage=sft"] if compose_stages([f"recipe={name}"]) else []
    spec = compose([f"recipe={name}", *stage, f"data.split={text}", f"model.template_args.x={text}"])
    Path("again.yaml").write_text(recipe_text(spec), encoding="utf-8")
    assert compose(["recipe=again.yaml"]) == spec


@settings(max_examples=100)
@given(st.sampled_from(sorted(all_keys())), st.text(alphabet="ab01.,:-[]{}$%~\\ '\"\n", max_size=8))
def test_any_value_is_accepted_or_refused_and_never_crashes(key, value):
    for arguments in (["recipe=quickstart", f"{key}={value}"], [recipe(f"defaults: [quickstart]\n{key}: {value}")]):
        try:
            assert compose(arguments).model.name
        except Refusal as refusal:
            assert refusal.problem


def test_list_and_fork():
    assert "qlora_llama70b" in call("list").out
    call("fork", "qlora_llama70b", "mine")
    assert compose(["recipe=mine"]) == compose(["recipe=qlora_llama70b"])
    assert "yours" in next(line for line in call("list").out.splitlines() if "mine" in line)
    assert "File exists" in refused("fork", "quickstart", "mine")
    assert "cannot name a recipe" in refused("fork", "quickstart", "../up")


def test_fork_of_a_recipe_that_builds_on_its_neighbour():
    Path("elsewhere").mkdir()
    Path("elsewhere/base.yaml").write_text("model: {name: a/b}")
    Path("elsewhere/child.yaml").write_text("defaults:\n  - base\ntrain: {steps: 3}")
    call("fork", "elsewhere/child.yaml", "mine")
    assert compose(["recipe=mine"]).model.name == "a/b"


def test_key_reference_is_up_to_date():
    assert (ROOT / "docs/keys.md").read_text(encoding="utf-8") == key_reference(), "run `make docs`"


def test_a_recipes_learning_rate_follows_a_change_of_method(capsys):
    assert compose(["recipe=lora_llama8b", "method=full"]).train.lr == 2e-5
    assert "train.lr=0.0002 is for method=lora, so method=full gets 2e-05" in capsys.readouterr().err
    assert compose(["recipe=full_gemma2b", "method=qlora"]).train.lr == 1e-4
    capsys.readouterr()
    assert compose(["recipe=lora_llama8b", "method=qlora"]).train.lr == 2e-4
    assert compose(["recipe=lora_llama8b", "method=full", "train.lr=2e-4"]).train.lr == 2e-4
    assert capsys.readouterr().err == ""
