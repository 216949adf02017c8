"""The habits of Hydra's users."""

import json
from pathlib import Path

import pytest
import yaml

from launcher.spec.compose import compose
from launcher.spec.schema import Spec

from support.commands import call, refused
from support.data_files import save


def test_cfg_job_prints_a_recipe_and_starts_nothing():
    arguments = ["recipe=qlora_llama7b", "hardware=2gpu", "train.lr=3e-4", "hardware.slurm.time=12:00:00"]
    printed = yaml.safe_load(call(*arguments, "--cfg", "job").out)
    assert (printed["method"], printed["train"]["lr"]) == ("qlora", 3e-4)
    assert (printed["hardware"]["devices_per_node"], printed["hardware"]["slurm"]["time"]) == (2, "12:00:00")
    assert list(Path().iterdir()) == []


def test_tilde_goes_back_to_the_default():
    save("mine.yaml", "defaults: [quickstart]\nlora: {r: 3, dropout: 0.5}\nmodel: {template_args: {a: 1, b: 2}}")
    spec = compose(["recipe=mine.yaml", "~lora.r", "~model.template_args.a"])
    assert (spec.lora.r, spec.lora.dropout, spec.model.template_args) == (Spec().lora.r, 0.5, {"b": 2})
    assert compose(["recipe=mine.yaml", "~lora"]).lora == Spec().lora
    assert "lora.r" in refused("plan", "recipe=mine.yaml", "~lora.rr")


def test_own_config_groups():
    save("conf/lora/wide.yaml", "r: 128\nalpha: 256")
    save("conf/experiment/slow.yaml", "# @package _global_\ntrain: {lr: 1.0e-6}")
    save("recipes/mine.yaml", "defaults: [quickstart, {lora: wide}]\nlora: {alpha: 1}")
    spec = compose(["recipe=quickstart", "lora=wide", "+experiment=slow", "lora.alpha=7"])
    assert (spec.lora.r, spec.lora.alpha, spec.train.lr) == (128, 7, 1e-6)
    assert (compose(["recipe=mine"]).lora.r, compose(["recipe=mine"]).lora.alpha) == (128, 1)
    assert "Did you mean lora=wide?" in refused("plan", "recipe=quickstart", "lora=wid")
    save("conf/lora/typo.yaml", "rank: 1")
    assert "typo.yaml" in refused("plan", "recipe=quickstart", "lora=typo")


@pytest.mark.sweep
def test_plan_compares_alternatives():
    arguments = [
        "plan",
        "-m",
        "recipe=full_gemma2b",
        "hardware=2gpu",
        "precision=fp32",
        "strategy=ddp",
        "method=full,lora",
    ]
    rows = [line.split() for line in call(*arguments).out.splitlines()]
    assert [row[:2] for row in rows if row[:1] in (["method=full"], ["method=lora"])] == [
        ["method=full", "no"],
        ["method=lora", "yes"],
    ]
    full, lora = json.loads(call(*arguments, "--json").out)
    assert ("needs" in full["refusal"], lora["plan"]["strategy"]) == (True, "ddp")
