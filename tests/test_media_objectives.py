"""Each objective on rows with images, against its definition in plain PyTorch."""

import json
import statistics
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from benchmarks import media_rows
from launcher.check import reference, rl_reference, tiny
from launcher.check.batch import run_together

from support.commands import call, curve, metrics, read_json
from support.media import losses, multimodal, planned, stock
from support.sweep import IS_SWEEP

pytestmark = pytest.mark.slow
SHARDED = "hardware=2cpu strategy=fsdp"
GRPO = f"{' '.join(rl_reference.GRPO)} rl.max_tokens={rl_reference.TOKENS} method=full model.train_towers=true"
SETTINGS = {
    "dpo": ("smolvlm", "pairs", f"objective=dpo method=full {SHARDED}"),
    "reward": ("smolvlm", "pairs", f"objective=reward method=qlora {SHARDED}"),
    "classify": ("gemma3", "classes", "objective=classify method=full model.train_towers=true"),
    "grpo": ("paddleocr_vl", "rows", GRPO),
    "grpo-smolvlm": ("smolvlm", "rows", GRPO),
    "grpo-smolvlm-sharded": ("smolvlm", "rows", f"{GRPO} {SHARDED}"),
}
ALSO_SHARDED = {
    "kto": "objective=kto",
    "orpo": "objective=orpo",
    "sft": "kl.beta=0.1 method=qlora model.train_towers=true",
    "distill": "objective=distill teacher={model} distill.on_policy=0.5 rl.max_tokens=4 distill.teacher_precision=nf4",
}
if IS_SWEEP:
    for name, keys in ALSO_SHARDED.items():
        rows = {"kto": "verdicts", "orpo": "pairs"}.get(name, "rows")
        SETTINGS |= {
            name: ("llava", rows, keys),
            f"{name}-sharded": ("llava", rows, f"{keys} hardware=2cpu strategy=zero3"),
        }
    SETTINGS |= {f"grpo-{each}": (each, "rows", GRPO) for each in ("gemma3", "qwen2_audio")}
OTHER = [{"role": "assistant", "content": [{"type": "text", "text": "No."}]}]


def rows_for(kind, world):
    chats = [row["messages"] for row in world.rows]
    if kind == "pairs":
        return [{"prompt": chat[:1], "chosen": chat[1:], "rejected": OTHER} for chat in chats]
    if kind == "verdicts":
        return [{"messages": chat, "label": at % 3 > 0} for at, chat in enumerate(chats)]
    if kind == "classes":
        files = sorted(each.name for each in world.folder.glob("*.png"))
        return [{"image": name, "label": "ab"[at % 2]} for at, name in enumerate(files[:10])]
    return world.rows


@pytest.fixture(scope="module")
def runs(once):
    def plan(folder, model, kind, keys):
        world = multimodal(once, model)
        data = tiny.write_jsonl(folder.with_suffix(".jsonl"), rows_for(kind, world))
        return planned(world, folder, f"data.path={data}", *keys.format(model=world.model).split())

    return once(
        "media-objectives", lambda folder: run_together([plan(folder / name, *each) for name, each in SETTINGS.items()])
    )


def as_its_card_says(run):
    loaded = {}
    with chdir(run / "model"):
        exec(Path("README.md").read_text().partition("```python")[2].partition("```")[0], loaded)
    # In evaluation mode, bitsandbytes would repack its weights on some CPUs, and fail on such small ones.
    return loaded["model"].train(), loaded["processor"]


def test_dpo(once, runs):
    world = multimodal(once, "smolvlm")
    model, frozen, rows = stock(world), stock(world), rows_for("pairs", world)

    def log_ratio(messages):
        return (losses(world, frozen, messages).detach() - losses(world, model, messages)).sum()

    def loss(index):
        step = reference.step_rows(rows, index)
        margins = [log_ratio(row["prompt"] + row["chosen"]) - log_ratio(row["prompt"] + OTHER) for row in step]
        return -functional.logsigmoid(0.1 * torch.stack(margins)).mean()

    assert curve(runs / "dpo") == pytest.approx(curve(reference.train(model, loss)), abs=2e-4, rel=1e-4)


def test_a_reward_model_with_no_class_of_its_own_loads_as_its_card_says_and_sees_the_image(once, runs):
    world, (model, processor) = multimodal(once, "smolvlm"), as_its_card_says(runs / "reward")
    assert "on a prompt with a made-up image" in (runs / "reward/model/README.md").read_text()

    def score(messages):
        return model(**media_rows.stock_inputs(processor, messages, world.folder)).logits.item()

    chats = [row["messages"] for row in world.rows]
    assert statistics.fmean(score(chat) > score(chat[:1] + OTHER) for chat in chats) > 0.8
    other_image = json.loads(json.dumps(chats[0]).replace("0.png", "8.png"))
    assert abs(score(chats[0]) - score(other_image)) > 1e-3


def test_a_classifier_of_bare_images(once, runs):
    """The checkpoint of step 3 gives step 4's loss, in stock transformers."""
    world = multimodal(once, "gemma3")
    call("export", runs / "classify", "--checkpoint", 3, "--out", "third/model")
    model, processor = as_its_card_says(Path("third"))
    found = []
    for row in reference.step_rows(rows_for("classes", world), 3):
        asked = [{"role": "user", "content": [{"type": "image", "path": row["image"]}]}]
        logits = model(**media_rows.stock_inputs(processor, asked, world.folder, as_prompt=True)).logits
        found.append(functional.cross_entropy(logits, torch.tensor([model.config.label2id[row["label"]]])).item())
    assert metrics(runs / "classify")[3]["loss"] == pytest.approx(statistics.fmean(found), abs=1e-4)


@pytest.mark.parametrize("name", [name for name in SETTINGS if name.startswith("grpo")])
def test_grpo_is_the_policy_gradient_of_its_rollouts(once, runs, name):
    world, steps = multimodal(once, SETTINGS[name][0]), rl_reference.logged_steps(runs / name)
    model = stock(world, towers=True)

    def logprobs(messages, ids):
        inputs = dict(media_rows.stock_inputs(world.processor, messages[:1], world.folder, as_prompt=True))
        start = inputs.pop("attention_mask").shape[1]
        inputs |= {key: functional.pad(each, (0, len(ids))) for key, each in inputs.items() if "type_ids" in key}
        inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([ids])], dim=1)
        return model(**inputs, use_cache=False).logits[0, start - 1 : -1].log_softmax(-1)[range(len(ids)), ids]

    def loss(index):
        terms, size = [], rl_reference.GROUP
        for place, row in enumerate(reference.step_rows(world.rows, index)):
            group = steps[index][place * size :][:size]
            rewards = [line["reward"] for line in group]
            for line in group:
                advantage = (line["reward"] - statistics.fmean(rewards)) / (statistics.stdev(rewards) + 1e-4)
                own = logprobs(row["messages"], line["ids"])
                terms.append(-advantage * (own - own.detach()).exp())
        return torch.cat(terms).mean() + 0 * sum(each.sum() for each in model.parameters())

    assert curve(runs / name) == pytest.approx(curve(reference.train(model, loss)), abs=2e-4)
    assert max(curve(runs / name, "logprob_gap")) < 1e-4
    assert read_json(runs / name / "plan.json")["sampling"]["shares_prompts"] == ("gemma3" not in name)


@pytest.mark.parametrize("name", [name.removesuffix("-sharded") for name in SETTINGS if name.endswith("-sharded")])
def test_sharding_changes_nothing(runs, name):
    assert curve(runs / f"{name}-sharded") == pytest.approx(curve(runs / name), abs=1e-4, rel=1e-4)
    assert len(metrics(runs / name)) == reference.STEPS
