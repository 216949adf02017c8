"""A run where a model is asked for, and recipes with stages."""

import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from launcher.check import reference

from support import stages
from support.commands import call, curve, launch, metrics, read_json, refused, write_only
from support.models import on, train_all
from support.rl import rollouts


@pytest.fixture(scope="module")
def staged(once, world):
    """The stages as one job that fails in the second and is resumed on two ranks, and as runs of their own."""

    def make(folder):
        recipe = f"recipe={stages.write_recipe(folder, world)}"
        job = [recipe, f"hardware.cache_dir={world.folder / 'cache'}"]
        (folder / "fail").touch()
        launch(*job, *on("single"), f"output_dir={folder / 'all'}", expect=1)
        (folder / "status.txt").write_text(call("status", folder / "all", expect=None).text)
        (folder / "fail").unlink()
        launch("resume", folder / "all", *on("fsdp"))
        for stage, before in (("sft", world.model), ("grpo", folder / "sft"), ("dpo", folder / "grpo")):
            train_all(folder, {stage: [*job, f"stage={stage}", f"model.name={before}", *on("single")]})

    return once("stages", make)


@pytest.mark.slow
def test_stages_resume_where_they_stopped_and_equal_separate_runs(staged):
    for stage in ("1-sft", "2-grpo", "3-dpo"):
        assert curve(staged / "all" / stage) == pytest.approx(curve(staged / stage[2:]), abs=1e-4)
    assert rollouts(staged / "all/2-grpo", "completion") == rollouts(staged / "grpo", "completion")
    assert "Going on from step 1" in (staged / "all/2-grpo/events.jsonl").read_text()
    assert (staged / "all/1-sft/events.jsonl").read_text().count('"began"') == 1
    assert read_json(staged / "all/3-dpo/plan.json")["strategy"] == "fsdp"
    assert "2-grpo" in (staged / "status.txt").read_text()
    card = (staged / "all/3-dpo/model/README.md").read_text()
    assert all(
        row in card for row in ("`1-sft` | sft | lora | 3", "`2-grpo` | grpo | lora | 2", "`3-dpo` | dpo | full | 2")
    )


@pytest.mark.slow
def test_full_tuning_and_another_rank_begin_at_what_stock_peft_gives(staged, world, tmp_path):
    job = [
        *world.basics,
        *reference.SETTINGS,
        f"model.name={staged / 'sft'}",
        "train.steps=1",
        "eval.size=0",
        *on("single"),
    ]
    train_all(tmp_path, {"full": [*job, "method=full"], "wider": [*job, "lora.r=8"]})
    batch = reference.padded(AutoTokenizer.from_pretrained(world.model), reference.step_rows(world.rows, 0))
    with torch.no_grad():
        untuned = AutoModelForCausalLM.from_pretrained(world.model)
        before, tuned = (
            untuned(**batch).loss.item(),
            PeftModel.from_pretrained(untuned, staged / "sft/model")(**batch).loss.item(),
        )
    assert before - tuned > 0.01
    assert [metrics(tmp_path / name)[0]["loss"] for name in ("full", "wider")] == pytest.approx([tuned] * 2, abs=1e-4)
    assert read_json(tmp_path / "wider/model/adapter_config.json")["r"] == 8

    write_only(*job, "output_dir=same")
    assert read_json("same/plan.json")["spec"]["model"]["adapter"] == str(staged / "sft")
    write_only(*job, "objective=dpo", f"model.name={world.model}", f"reference={staged / 'sft'}", "output_dir=judged")
    assert read_json("judged/plan.json")["spec"]["reference"] == str(staged / "sft/merged/step-3")


@pytest.mark.parametrize(
    ("override", "told"),
    [
        ("stages.dpo.data.path=absent.jsonl", "in the stage 3-dpo, there is no data"),
        ("stages.grpo.rl.reward=absent.py:f", "in the stage 2-grpo,"),
        ("stages.sft.reference=stage:dpo", "no such stage runs before this one"),
        ("stages.kto.train.lr=1", "there is no stage kto"),
        ("dpo.beta=0.3", "stages.NAME.KEY=VALUE"),
    ],
)
def test_a_mistake_in_any_stage_is_refused_before_the_first_starts(override, told, world, tmp_path):
    job = [
        f"recipe={stages.write_recipe(tmp_path, world)}",
        f"hardware.cache_dir={world.folder / 'cache'}",
        *on("single"),
    ]
    assert told in refused(*job, override, "output_dir=run")
    assert not Path("run").exists()


def test_every_stage_is_planned_with_nothing_trained(world, tmp_path):
    plans = json.loads(
        call("plan", f"recipe={stages.write_recipe(tmp_path, world)}", "hardware=8xa100_40gb", "--json").out
    )
    assert {name: each["spec"]["method"] for name, each in plans.items()} == {
        "1-sft": "lora",
        "2-grpo": "lora",
        "3-dpo": "full",
    }


@pytest.mark.slow
def test_an_adapter_is_merged_for_a_run_that_embeds(staged, world):
    fields = ["data.anchor_field=prompt", "data.positive_field=response"]
    write_only(
        *world.basics, f"model.name={staged / 'sft'}", "objective=embed", *fields, "output_dir=run", *on("single")
    )
    assert read_json("run/plan.json")["spec"]["model"]["name"] == str(staged / "sft/merged/step-3")
