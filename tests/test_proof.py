"""A result appears only if stock libraries get from it what the run's own model gave."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from launcher.check import reference, tiny
from launcher.check.batch import run_together
from launcher.results import frugal
from launcher.run.folder import RunFolder
from launcher.tasks.causal_lm import export as language

from support.cards import card_code, loaded
from support.commands import call, metrics, read_json, refused, write_only
from support.models import on, train_all

pytestmark = pytest.mark.slow

ROWS = [{"prompt": "red", "response": "tea"}, {"prompt": "seven", "response": "a"}]


@pytest.fixture(scope="module")
def runs(once, world):
    def make(folder):
        job, two = [*world.arguments, "train.lr=0.02", *on("single")], tiny.write_jsonl(folder / "two.jsonl", ROWS)
        new_end = ["model.add_tokens=<end>", "model.eos_token=<end>", f"data.path={two}", "train.steps=25"]
        wide = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.05}
        tiny.save_model(folder / "in-bf16", dtype=torch.bfloat16, **wide)
        cases = {
            "lora": job,
            "bf16": [*job, "precision=bf16"],
            "slight": [*job, f"model.name={folder / 'in-bf16'}", "train.steps=1", "train.lr=3e-5"],
            "qlora": [*job, "method=qlora"],
            "new-end": [*job, *new_end, "train.clip=1", "checkpoint.every=never", "eval.every=never"],
        }
        train_all(folder, cases)

    return once("proof", make)


def edit_json(file, **changes):
    file.write_text(json.dumps(read_json(file) | changes))


def edit_weights(file, change):
    weights = {name: change(name, each.clone()) for name, each in load_file(file).items()}
    save_file(
        {name: each for name, each in weights.items() if each is not None}, file.with_name("new"), {"format": "pt"}
    )
    file.with_name("new").replace(file)


def scaled(part, factor):
    return lambda folder: edit_weights(
        next(folder.glob("*model.safetensors")), lambda name, each: each * factor if part in name else each
    )


DAMAGE = {
    "a weight is 2% off": ("lora", scaled("1.mlp.down_proj", 1.02), "from the run's on average"),
    "in bf16, a weight is 30% off": ("bf16", scaled("1.mlp.down_proj", 1.3), "from the run's on average"),
    "a weight is missing": (
        "lora",
        lambda folder: edit_weights(
            folder / "model.safetensors", lambda name, each: None if "lm_head" in name else each
        ),
        "from the run's on average",
    ),
    "another RoPE base": (
        "lora",
        lambda folder: edit_json(folder / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 5e5}),
        "from the run's on average",
    ),
    "another template": (
        "lora",
        lambda folder: (folder / "chat_template.jinja").write_text("{{ 1 }}"),
        "chat template",
    ),
    "it never stops": ("lora", lambda folder: edit_json(folder / "generation_config.json", eos_token_id=7), "not stop"),
    "it does not load": ("lora", lambda folder: (folder / "model.safetensors").write_text("x"), "it fails with"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_export_does_not_appear(name, runs, monkeypatch):
    run, damage, told = DAMAGE[name]
    write = language.write_shards
    monkeypatch.setattr(language, "write_shards", lambda tensors, folder: (write(tensors, folder), damage(folder)))
    failure = call("export", runs / run, "--out", "merged", expect=1).err
    assert "not handed over" in failure and told in failure
    assert not Path("merged").exists()
    if name == "a weight is 2% off":
        call("export", runs / run, "--out", "merged", "--unproved")
        assert "It was not loaded or compared" in Path("merged/README.md").read_text()


def test_a_damaged_adapter_does_not_appear(runs, monkeypatch):
    folder, write = RunFolder(shutil.copytree(runs / "lora", "run")), language.write_adapter
    (target := folder.path / "again").mkdir()
    monkeypatch.setattr(
        language,
        "write_adapter",
        lambda *given: (write(*given), edit_json(target / "adapter_config.json", lora_alpha=7)),
    )
    with pytest.raises(language.RunError, match="from the run's on average"):
        language.write_result(folder, folder.plan(), folder.checkpoints / "step-6", target)


def test_rounding_alone_passes(runs):
    assert "mean gap" in call("export", runs / "bf16", "--out", "own").out
    assert "mean gap" in call("export", runs / "lora", "--dtype", "bf16", "--out", "rounded").out


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_an_update_that_is_finer_than_16_bits_is_still_in_the_export(name, dtype, runs):
    call("export", runs / "slight", "--dtype", name, "--out", "merged")
    exact = loaded(runs / "slight/model")[0].merge_and_unload().state_dict()
    base, exported = (load_file(Path(each, "model.safetensors")) for each in (runs / "in-bf16", "merged"))

    def update(weights):
        return torch.cat([(weights[key].float() - base[key].float()).flatten() for key in base if "proj" in key])

    def share_kept(weights):
        return (update(weights) @ update(exact) / update(exact).square().sum()).item()

    assert share_kept({key: each.to(dtype) for key, each in exact.items()}) < 0.8, "rounding to the nearest loses it"
    assert share_kept(exported) == pytest.approx(1, abs=0.05)


def test_a_qlora_card_loads_the_base_that_was_trained_on(runs, world):
    batch, claimed = reference.padded(tiny.tokenizer(), world.held_out), metrics(runs / "qlora")[-1]["eval_loss"]
    assert "load_in_4bit=True" in card_code(runs / "qlora/model")
    assert loaded(runs / "qlora/model")[0](**batch).loss.item() == pytest.approx(claimed, abs=1e-4)


def test_an_adapters_files_do_not_say_where_its_base_lies(runs, world):
    for file in (runs / "qlora/model").iterdir():
        assert str(world.folder).encode() not in file.read_bytes(), file.name
    shutil.copytree(world.model, "models/tiny")
    train_all(Path.cwd(), {"run": [*world.basics, "model.name=models/tiny", "train.steps=1", *on("single")]})
    assert AutoPeftModelForCausalLM.from_pretrained("run/model").name_or_path == "./models/tiny"


def test_an_adapter_with_a_new_end_token_stops(runs):
    model, tokenizer = loaded(runs / "new-end/model")
    for row in ROWS:
        prompt = tokenizer(row["prompt"] + "\n", return_tensors="pt")
        answer = model.generate(**prompt, max_new_tokens=9, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(answer) == row["response"] + "<end>"


def test_converted_weights_go_to_disk_and_keep_their_values(tmp_path):
    tiny.save_model(Path("base"), "mixtral", hidden_size=256, intermediate_size=512, dtype=torch.bfloat16)
    ids, plain = torch.arange(3, 30)[None], AutoModelForCausalLM.from_pretrained("base", dtype=torch.float32)
    with frugal.frugal_loading(0, tmp_path):
        model = AutoModelForCausalLM.from_pretrained("base", dtype=torch.float32)
    fused = model.model.layers[1].mlp.experts.gate_up_proj
    assert frugal.is_mapped(fused) and not frugal.is_mapped(plain.model.layers[1].mlp.experts.gate_up_proj)
    with frugal.frugal_passes(model):
        assert torch.equal(model(ids).logits, plain(ids).logits)


def save_adapter(world, **settings):
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(world.model),
        LoraConfig(**{"r": 4, "target_modules": ["q_proj"], "init_lora_weights": False} | settings),
    )
    model.save_pretrained("adapter")


def test_a_run_that_would_not_begin_at_its_adapter_is_refused_before_step_1(world):
    """The stand-in for a setting that we do not know of is one that is changed behind the plan's back."""
    save_adapter(world)
    write_only(*world.basics, "model.adapter=adapter", *on("ddp"), "output_dir=run")
    edit_json(Path("adapter/adapter_config.json"), lora_alpha=16)
    run_together([Path("run")])
    assert "the run would not begin at what" in Path("run/error.txt").read_text()
    assert not Path("run/metrics.jsonl").exists()


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_4", "olora"])
def test_an_adapter_that_changed_its_base_is_refused(start, world):
    save_adapter(world, init_lora_weights=start)
    assert f"init_lora_weights={start}" in refused("plan", *world.basics, "model.adapter=adapter", "hardware=cpu")


def test_an_adapter_for_another_base_says_so(world):
    save_adapter(world)
    job = [*world.basics, "model.adapter=adapter", "hardware=cpu"]
    tiny.save_model(Path("other/llama"), seed=1)
    assert f"made for {world.model}" in " ".join(write_only(*job, "model.name=other/llama").out.split())
    assert "made for" not in write_only(*job, f"model.name={shutil.copytree(world.model, 'copy')}").out


def test_a_classifier_keeps_its_classes_and_its_tokenizers_last_token(world):
    names, tokenizer = ["praise", "complaint", "other"], tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = tiny.processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", tiny.BOS), ("</s>", tiny.EOS)]
    )
    model = AutoModelForSequenceClassification.from_pretrained(world.model, id2label=dict(enumerate(names)))
    model.config.save_pretrained("base")
    torch.save(model.state_dict(), "base/pytorch_model.bin")
    edit_json(Path("base/config.json"), architectures=[type(model).__name__])
    tokenizer.save_pretrained("base")
    rows = [{"text": row["response"], "label": names[at % 2]} for at, row in enumerate(world.rows)]
    data = tiny.write_jsonl(Path("rows.jsonl"), rows)
    job = [
        *world.basics,
        "model.name=base",
        "objective=classify",
        f"data.path={data}",
        f"eval.path={data}",
        "eval.keep_apart=false",
    ]
    job += ["data.max_length=12", "method=full", "train.steps=1", *on("single")]
    assert "would swap their meanings" in refused(*job, "classify.labels=complaint,praise,other")
    train_all(Path.cwd(), {"run": job})
    labels = torch.tensor([names.index(row["label"]) for row in rows])
    for folder, key in (("base", "eval_loss_before"), ("run/model", "eval_loss")):
        model, tokenizer = (
            each.from_pretrained(folder) for each in (AutoModelForSequenceClassification, AutoTokenizer)
        )
        batch = tokenizer(
            [row["text"] for row in rows], padding=True, truncation=True, max_length=12, return_tensors="pt"
        )
        assert list(model.config.id2label.values()) == names
        assert model(**batch, labels=labels).loss.item() == pytest.approx(metrics("run")[0][key], abs=1e-4)
    assert "The run begins at what stock libraries give" in Path("run/events.jsonl").read_text()


def test_an_end_token_that_was_never_learned_needs_the_head_too(world):
    (tokenizer := tiny.tokenizer()).add_tokens(["<spare>", "<|im_start|>", "<|im_end|>"], special_tokens=True)
    tiny.save_model(Path("base"), vocab_size=len(tokenizer), tie_word_embeddings=False)
    tokenizer.save_pretrained("base")

    def unlearned(name, weight):
        if len(weight) == len(tokenizer):
            weight[-3:] = weight[-1].clone()
        return weight

    edit_weights(Path("base/model.safetensors"), unlearned)
    job = [*world.basics, "model.name=base", "model.chat_template=chatml", "hardware=cpu"]
    for trained in ("embed_tokens", "lm_head"):
        assert "Add lora.also_train=embed_tokens,lm_head" in refused(*job, f"lora.also_train={trained}")
    write_only(*job, "lora.also_train=embed_tokens,lm_head")


def test_a_reference_needs_the_models_token_ids_and_not_its_padding(world):
    job = [*world.basics, "eval.size=0", f"data.limit={reference.BATCH}", "train.steps=1", *on("single")]
    swapped = tiny.save_model(Path("swapped"))
    saved = read_json(swapped / "tokenizer.json")
    saved["model"]["vocab"] |= {"a": saved["model"]["vocab"]["b"], "b": saved["model"]["vocab"]["a"]}
    (swapped / "tokenizer.json").write_text(json.dumps(saved))
    assert "the reference has another tokenizer" in refused(*job, "objective=dpo", "reference=swapped")

    tiny.save_model(Path("padded"), seed=1, vocab_size=272)
    job.append("reference=padded")
    train_all(Path.cwd(), {"dpo": [*job, "objective=dpo"], "kl": [*job, "kl.beta=0.1"]})
    own, other = (reference.load(each) for each in (world.model, Path("padded")))
    ratios = []
    for side in ("chosen", "rejected"):
        batch = reference.padded(tiny.tokenizer(), world.rows[: reference.BATCH], side)
        targets = batch["labels"][:, 1:]
        losses = [
            torch.nn.functional.cross_entropy(model(**batch).logits[:, :-1].mT, targets, reduction="none").sum(1)
            for model in (own, other)
        ]
        ratios.append(losses[1] - losses[0])
    expected = -torch.nn.functional.logsigmoid(0.1 * (ratios[0] - ratios[1])).mean()
    assert metrics("dpo")[0]["loss"] == pytest.approx(expected.item(), abs=1e-4)
    batch = reference.padded(tiny.tokenizer(), world.rows[: reference.BATCH])
    logs = [model(**batch).logits[:, :-1, :259][batch["labels"][:, 1:] >= 0].log_softmax(-1) for model in (own, other)]
    assert metrics("kl")[0]["kl"] == pytest.approx((logs[0].exp() * (logs[0] - logs[1])).sum(1).mean().item(), abs=1e-4)


TASK = """
import torch
from torch import nn
from launcher import Task

class Tied(Task):
    def __init__(self, tied=False):
        self.tied = tied

    def build_model(self):
        model = nn.Sequential(nn.Embedding(999, 64), nn.Linear(64, 64), nn.Linear(64, 999))
        model[2].weight = model[0].weight if self.tied else model[2].weight
        return model

    def examples(self, split):
        return list(torch.arange(8)) if split == "train" else []

    def collate(self, examples):
        return torch.stack(examples)

    def count(self, batch):
        return len(batch)

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch), batch, reduction="sum")
"""


def test_a_tasks_adapters_are_planned_with_their_whole_model_and_never_merged_into_a_tie():
    Path("task.py").write_text(TASK)
    job = [
        "task.target=task.py:Tied",
        "method=lora",
        "lora.r=1",
        "train.steps=1",
        "checkpoint.every=never",
        "hardware=cpu",
    ]
    assert "share their weight" in refused(*job, "task.args.tied=true")
    train_all(Path.cwd(), {"run": job})
    assert "it has the loss that it had before the adapters were merged" in Path("run/model/README.md").read_text()
    written = sum(
        file.stat().st_size for file in Path("run").glob("[cm]*/**/*") if file.suffix in (".safetensors", ".distcp")
    )
    assert read_json("run/plan.json")["disk_bytes"] == pytest.approx(written, rel=0.1)
