"""The KL penalty, DPO, starting adapters and new tokens, on real workers against plain PyTorch."""

import copy

import pytest
import torch
from peft import PeftModel
from torch.nn import functional
from transformers import AutoTokenizer

from launcher import Run
from launcher.check import reference, tiny
from launcher.check.batch import run_together
from launcher.terminal import printable

from support.cards import loaded
from support.commands import call, curve, metrics, plan, refused, write_only
from support.objectives import OBJECTIVES, plain_curve
from support.sweep import sampled

pytestmark = pytest.mark.slow

CASES = [
    (objective, method, strategy)
    for objective in OBJECTIVES
    for method in ("full", "lora")
    for strategy in ("ddp", "fsdp", "zero3")
]
CASES += [("kl", "full", "zero2"), ("dpo", "lora", "zero2")]
CASES = sampled(CASES, [("kl", "full", "fsdp"), ("kl", "lora", "zero3"), ("dpo", "lora", "ddp")])
AFTER_SFT = sampled(["ddp", "fsdp"], ["fsdp"])
NEW_TOKENS = ["model.chat_template=chatml", "model.add_tokens=<|im_start|>,<|im_end|>"]


@pytest.fixture(scope="module")
def runs(once, world):
    def make(folder):
        def write(cases):
            for name, arguments in cases.items():
                write_only(*world.arguments, "hardware=2cpu", *arguments, f"output_dir={folder / name}")
            run_together([folder / name for name in cases])

        tiny.save_model(folder / "other", seed=1)
        tiny.save_model(folder / "tied", "gemma2")
        first = {"-".join(case): [OBJECTIVES[case[0]], f"method={case[1]}", f"strategy={case[2]}"] for case in CASES}
        first |= {"sft": [], "named": [OBJECTIVES["kl"], f"reference={folder / 'other'}"]}
        first |= {
            "tokens": [*NEW_TOKENS, "strategy=fsdp"],
            "tied-tokens": [*NEW_TOKENS, f"model.name={folder / 'tied'}"],
        }
        first |= {"checkpointed": ["objective=dpo", "memory.activation_checkpointing=true", "strategy=zero3"]}
        write(first)
        second = {
            f"after-{each}": ["objective=dpo", f"model.adapter={folder / 'sft'}", "lora.r=99", f"strategy={each}"]
            for each in AFTER_SFT
        }
        write(second | {"after-tokens": [OBJECTIVES["kl"], f"model.adapter={folder / 'tokens'}"]})

    return once("objectives", make)


@pytest.mark.parametrize(("objective", "method", "strategy"), CASES)
def test_objective_matches_plain_pytorch(objective, method, strategy, runs, world):
    run = runs / f"{objective}-{method}-{strategy}"
    model = reference.load(world.model, None if method == "full" else {})
    assert curve(run) == pytest.approx(plain_curve(objective, model, reference.load(world.model), world), abs=1e-4)
    if objective == "kl":
        first, *later = curve(run, "kl")
        assert first == pytest.approx(0, abs=1e-7)
        assert min(later) > 1e-4


def test_gradient_checkpointing_does_not_disturb_the_reference(runs):
    assert curve(runs / "checkpointed") == pytest.approx(curve(runs / "dpo-lora-ddp"), abs=1e-4)


def test_a_named_reference(runs, world):
    expected = plain_curve("kl", reference.load(world.model, {}), reference.load(runs / "other"), world)
    assert curve(runs / "named") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("strategy", AFTER_SFT)
def test_dpo_after_sft_takes_the_sft_adapter_as_its_reference(strategy, runs, world):
    model = PeftModel.from_pretrained(reference.load(world.model), runs / "sft/model", is_trainable=True).eval()
    assert curve(runs / f"after-{strategy}") == pytest.approx(
        plain_curve("dpo", model, copy.deepcopy(model), world), abs=1e-4
    )


def test_planner_counts_a_second_copy_only_where_there_is_one(world):
    def weights(*arguments):
        return plan(*world.basics, "hardware=cpu", *arguments)["ranks"][0]["parts"]["weights"]

    assert weights("objective=dpo") == weights()
    assert weights("method=full", "kl.beta=0.1") == 2 * weights("method=full")


@pytest.mark.parametrize("name", ["tokens", "tied-tokens"])
def test_new_tokens_are_trained_and_exported(name, runs, world, tmp_path):
    call("export", runs / name, "--out", tmp_path / "merged")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "merged")
    assert (len(tokenizer), tokenizer.eos_token) == (261, "<|im_end|>")
    total = count = 0
    models = [loaded(folder)[0] for folder in (tmp_path / "merged", runs / name / "model")]
    for row in world.held_out:
        turns = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["response"]}]
        ids = tokenizer.apply_chat_template(turns, return_dict=True, return_tensors="pt")["input_ids"][:, :-1]
        targets = len(row["response"].encode()) + 1
        with torch.no_grad():
            merged, adapted = (model(input_ids=ids).logits for model in models)
        torch.testing.assert_close(merged, adapted, atol=1e-4, rtol=0)
        total, count = (
            total + functional.cross_entropy(merged[0, -targets - 1 : -1], ids[0, -targets:], reduction="sum"),
            count + targets,
        )
    assert total / count == pytest.approx(metrics(runs / name)[-1]["eval_loss"], abs=1e-4)
    embeddings = models[0].get_input_embeddings().weight
    assert not torch.allclose(embeddings[259], embeddings[260]), "they start out equal"
    assert 260 in models[0].generation_config.eos_token_id


def test_a_run_goes_on_from_an_adapter_with_new_tokens(runs):
    first = metrics(runs / "after-tokens")[0]
    assert first["eval_loss_before"] == pytest.approx(metrics(runs / "tokens")[-1]["eval_loss"], abs=1e-4)
    assert first["kl"] == pytest.approx(0, abs=1e-7)


def test_sample_continues_the_prompt_as_stock_peft_does(runs, world):
    tokenizer = AutoTokenizer.from_pretrained(world.model)
    model = PeftModel.from_pretrained(reference.load(world.model), runs / "sft/model")
    prompt = tokenizer("red tea\n", return_tensors="pt")
    expected = tokenizer.decode(
        model.generate(**prompt, max_new_tokens=8, do_sample=False)[0, 9:], skip_special_tokens=True
    )
    assert Run(runs / "sft").generate("red tea", max_tokens=8) == expected != ""
    assert call("sample", runs / "sft", "red tea", "--max-tokens", 8).out == printable(expected) + "\n"


def test_settings_that_contradict(runs, world):
    assert "nothing would use it" in refused(*world.basics, "reference=a/b")
    assert "launch export" in refused(*world.basics, f"model.adapter={runs / 'sft'}", "method=full")
    tiny.save_model("wider", hidden_size=64)
    write_only(*world.basics, "model.name=wider", "output_dir=fits")
    assert "was not made for this model" in refused(*world.basics, "model.name=wider", f"model.adapter={runs / 'sft'}")
