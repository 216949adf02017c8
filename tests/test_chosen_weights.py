"""Settings that decide which weights learn, how fast and from what loss, against plain PyTorch and stock libraries."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from launcher.check import reference, tiny

from support.cards import loaded
from support.commands import call, curve, metrics, plan, refused, write_only
from support.models import on, train_all

pytestmark = pytest.mark.slow

PART = ["method=full", r"model.train_only=last:1,model\.norm"]
STRATEGIES = ("single", "fsdp", "zero3")
PAIRS = [row | {"chosen": row["response"], "rejected": "No."} for row in tiny.rows(reference.BATCH)]


@pytest.fixture(scope="module")
def runs(once, world):
    def make(folder):
        tiny.save_model(folder / "mixtral", "mixtral")
        one = [*world.arguments, *on("single")]
        step = [*one, "train.steps=1", "train.clip=0", "train.weight_decay=0"]
        pairs = f"data.path={tiny.write_jsonl(folder / 'pairs.jsonl', PAIRS)}"
        tokens = ["model.add_words=<w>", "model.add_tokens=<b>", "model.bos_token=<b>", "model.unk_token=<b>"]
        cases = {f"part-{each}": [*world.arguments, *PART, *on(each)] for each in STRATEGIES}
        cases |= {
            "dft": [*one, "method=full", "objective=dft"],
            "orpo": [*step, pairs, "eval.size=0", "objective=orpo", "orpo.likelihood=response"],
            "plus": [
                *step,
                *on("zero2"),
                "lora.b_lr_ratio=4",
                "train.epsilon=1e-12",
                r"lora.targets=^.*1\.mlp\.up_proj",
            ],
            "tokens": [*step, "method=full", *tokens, "model.vocabulary_multiple=32", "model.chat_template=alpaca"],
            "experts": [
                *step,
                f"model.name={folder / 'mixtral'}",
                "lora.experts=by_name",
                "lora.targets=q_proj,w1,w2,w3",
            ],
        }
        train_all(folder, cases)

    return once("chosen_weights", make)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_only_the_chosen_weights_train(runs, world, strategy):
    model, tokenizer = reference.load(world.model), tiny.tokenizer()
    for name, weight in model.named_parameters():
        weight.requires_grad_(name.startswith(("model.layers.1.", "model.norm")))
    expected = reference.train(
        model, lambda at: model(**reference.padded(tokenizer, reference.step_rows(world.rows, at))).loss
    )
    assert curve(runs / f"part-{strategy}") == pytest.approx(curve(expected), abs=1e-4)
    torch.testing.assert_close(
        loaded(runs / f"part-{strategy}/model")[0].state_dict(), model.state_dict(), atol=1e-4, rtol=0
    )


def test_the_frozen_part_is_read_from_the_base_so_a_changed_base_is_refused(runs, world):
    shutil.copytree(runs / "part-single", "run")
    other = tiny.save_model(Path("other"), seed=1)
    assert "model.name" in refused("resume", "run", "train.steps=8", f"model.name={other}")
    assert "cannot change in mid-run" in refused("resume", "run", "train.steps=8", "model.train_only=first:1")
    write_only("resume", "run", "train.steps=8")


def test_the_plan_counts_the_chosen_weights_and_refuses_what_names_none(world):
    """The planner keeps only one block of each kind, so this model has many."""
    deep = tiny.save_model(Path("deep"), num_hidden_layers=12)
    layer = reference.load(deep).model.layers[0]
    block, up = sum(each.numel() for each in layer.parameters()), layer.mlp.up_proj.weight
    job = [*world.basics, f"model.name={deep}", "hardware=cpu", "method=full"]
    counts = {"spread:4": 4 * block, "last:5,first:2": 7 * block, r"model\.layers\.[35]\.mlp\.up": 2 * up.numel()}
    assert {each: plan(*job, f"model.train_only={each}")["model"]["trainable"] for each in counts} == counts
    adapted = plan(*job, "method=lora", "lora.r=2", "lora.targets=layers.3.mlp.up_proj,^.*[57].mlp.up_proj,^lm_he.d")
    assert adapted["model"]["trainable"] == 3 * 2 * sum(up.shape) + 2 * (up.shape[1] + len(tiny.tokenizer()))
    assert not adapted["chunked_loss"]
    assert "no weight's name starts like that" in refused("plan", *job, "model.train_only=layers")
    assert "would grow the embeddings" in refused(*job, "method=lora", "model.vocabulary_multiple=32")
    assert "Use method=full" in refused("plan", *job, "method=lora", "model.train_only=last:1")


def test_all_linear_reaches_routed_experts_through_the_names_of_shared_ones(world):
    shape = {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    }
    base = tiny.save_model(Path("base"), "qwen2_moe", vocab_size=264, **shape)
    layers = {
        name.rpartition(".")[2]
        for name, each in reference.load(base).named_modules()
        if isinstance(each, torch.nn.Linear)
    }
    stock = reference.load(base, {"target_modules": sorted(layers - {"lm_head"})})
    job = [*world.basics, f"model.name={base}", "hardware=cpu", "lora.r=4"]
    counts = [plan(*job, f"lora.experts={each}")["model"]["trainable"] for each in ("false", "by_name")]
    assert counts[0] < counts[1] == stock.get_nb_trainable_parameters()[0]


def _log_probabilities(model, rows, answer="response"):
    batch = reference.padded(tiny.tokenizer(), rows, answer)
    labels = batch.pop("labels")[:, 1:]
    return model(**batch).logits[:, :-1].log_softmax(-1).gather(2, labels.clamp(min=0)[..., None])[..., 0], labels >= 0


def test_dft_weighs_each_token_by_its_probability(runs, world):
    model = reference.load(world.model)

    def loss(index):
        logs, mask = _log_probabilities(model, reference.step_rows(world.rows, index))
        return -(logs.exp().detach() * logs)[mask].mean()

    assert curve(runs / "dft") == pytest.approx(curve(reference.train(model, loss)), rel=1e-4)


@torch.no_grad()
def test_orpos_likelihood_can_be_of_the_response_alone(runs, world):
    sides = (_log_probabilities(reference.load(world.model), PAIRS, side) for side in ("chosen", "rejected"))
    chosen, rejected = ((logs * mask).sum(1) / mask.sum(1) for logs, mask in sides)
    odds = chosen.exp().logit() - rejected.exp().logit()
    expected = (-chosen - 0.1 * torch.nn.functional.logsigmoid(odds)).mean()
    assert metrics(runs / "orpo")[0]["loss"] == pytest.approx(expected.item(), abs=1e-5)


def test_a_pattern_chooses_the_layers_and_their_second_matrices_learn_faster(runs):
    """With no epsilon to speak of, Adam's first step moves each weight by its learning rate."""
    adapter = load_file(runs / "plus/model/adapter_model.safetensors")
    assert {name.partition(".lora_")[0] for name in adapter} == {"base_model.model.model.layers.1.mlp.up_proj"}
    (second,) = (value for name, value in adapter.items() if "lora_B" in name)
    torch.testing.assert_close(second.abs(), torch.full_like(second, 4 * reference.LR), rtol=1e-3, atol=0)


def test_added_words_stay_in_decoded_text_and_the_result_starts_with_the_new_token(runs):
    model, tokenizer = loaded(runs / "tokens/model")
    ids = tokenizer("a<w>")["input_ids"]
    assert (tokenizer.convert_ids_to_tokens(ids), tokenizer.decode(ids, skip_special_tokens=True)) == (
        ["<b>", "a", "<w>"],
        "a<w>",
    )
    assert (tokenizer.unk_token, model.config.vocab_size, model.config.bos_token_id) == ("<b>", 288, ids[0])
    prompt = AutoTokenizer.from_pretrained(runs / "tokens/model").apply_chat_template(
        [{"role": "user", "content": "Q"}], tokenize=False, add_generation_prompt=True
    )
    assert prompt.startswith("<b>Below is an instruction")


def test_experts_are_adapted_by_the_names_of_their_layers_as_peft_adapts_them(runs):
    stock = reference.load(runs / "mixtral", {"target_modules": ["q_proj", "w1", "w2", "w3"]})
    expected = {
        name.replace(".default", ""): each.shape for name, each in stock.named_parameters() if each.requires_grad
    }
    assert any("experts" in name for name in expected)
    assert {
        name: each.shape for name, each in load_file(runs / "experts/model/adapter_model.safetensors").items()
    } == expected
    call("export", runs / "experts", "--out", "merged")  # which proves it
