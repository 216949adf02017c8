"""`launch import`"""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
import yaml

from launcher.check import tiny
from launcher.run.schedule import learning_rate
from launcher.spec.compose import compose

from support.commands import call, refused
from support.data_files import lines, save

AXOLOTL = """
base_model: org/model
adapter: qlora
load_in_4bit: true
lora_r: 8
lora_alpha: 16
lora_target_modules: [q_proj, v_proj]
datasets:
  - {path: org/chats, type: chat_template, field_messages: turns, roles: {user: [human]}, split: "train[:5%]"}
val_set_size: 0.1
sequence_len: 512
micro_batch_size: 2
gradient_accumulation_steps: 3
num_epochs: 2
learning_rate: 2e-5
cosine_min_lr_ratio: 0.1
warmup_steps: 7
optimizer: adamw_bnb_8bit
evals_per_epoch: 4
flash_attention: true
fsdp_config: {offload_params: true}
neftune_noise_alpha: 5
relora: false
wandb_watch:
"""


def imported(text, *options):
    Path("config.yml").write_text(text)
    result = call("import", "config.yml", *options)
    Path("recipe.yaml").write_text(result.out)
    return compose(["recipe=recipe.yaml"]), result


def test_an_axolotl_config_keeps_what_decides_the_result_and_names_every_key():
    spec, result = imported(AXOLOTL, "--devices", 4)
    assert (spec.method, spec.lora.r, spec.lora.targets) == ("qlora", 8, ("q_proj", "v_proj"))
    assert (spec.data.messages_field, spec.data.roles, spec.data.split) == ("turns", ("human:user",), "train[:5%]")
    assert (spec.train.global_batch_size, spec.train.epochs, spec.train.warmup) == (24, 2, "7steps")
    assert (spec.train.lr, spec.train.min_lr, spec.train.optimizer) == (2e-5, pytest.approx(2e-6), "adamw_8bit")
    assert (spec.eval.size, spec.eval.every, spec.data.too_long) == (0.1, "0.25epochs", "drop")
    comments = " ".join(line for line in result.out.splitlines() if line.startswith("#"))
    assert [key for key, value in yaml.safe_load(AXOLOTL).items() if value is not None and key not in comments] == []
    assert result.err == "Not supported, so the result may differ: neftune_noise_alpha: 5\n"


def test_a_packed_batch_is_counted_in_tokens():
    spec, result = imported(AXOLOTL + "sample_packing: true")
    assert spec.train.global_batch_tokens == 2 * 3 * 512
    assert "as run on 1 device" in result.out


def test_llama_factorys_data_comes_from_its_catalogue_and_its_defaults_are_its_own():
    Path("data").mkdir()
    pairs = {"file_name": "pairs.json", "ranking": True, "columns": {"prompt": "q", "chosen": "a", "rejected": "b"}}
    Path("data/dataset_info.json").write_text(json.dumps({"pairs": pairs, "far": {"hf_hub_url": "org/far"}}))
    config = "model_name_or_path: org/model\nstage: dpo\npref_loss: orpo\npref_beta: 0.3\ndataset: pairs,far,lost"
    spec, result = imported(config)
    near, far, _ = spec.data.sources
    assert (near.path, near.prompt_field, near.rejected_field) == (str(Path("data/pairs.json").absolute()), "q", "b")
    assert (far.path, spec.objective, spec.get("orpo.beta"), spec.lora.r, spec.lora.alpha) == (
        "org/far",
        "orpo",
        0.3,
        8,
        16,
    )
    assert (spec.train.lr, spec.train.epochs, spec.train.schedule, spec.eval.size) == (5e-5, 3, "linear", 0)
    assert "dataset: 'lost'" in result.err


BASE = {"base_model": "a/b", "learning_rate": 1.0, "datasets": [{"path": "org/set", "type": "chat_template"}]}
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8}
FACTORY = {"model_name_or_path": "a/b", "do_train": True, "dataset": "rows", "template": "llama3", "learning_rate": 1.0}
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
OWN_TEST = {"path": "org/set", "name": "b", "data_files": "t.json", "type": "chat_template", "field_messages": "turns"}


def from_config(config, *options, entry=None):
    far = {"hf_hub_url": "org/far", "subset": "b", "split": "test", "columns": {"prompt": "q", "response": "a"}}
    catalogue = {"rows": {"file_name": "rows.jsonl"} | (entry or {}), "far": far}
    save("data/dataset_info.json", json.dumps(catalogue))
    return imported(yaml.safe_dump(config), *options)


MEANINGS = {
    "devices that share rows": (
        BASE | {"micro_batch_size": 2, "context_parallel_size": 2, "tensor_parallel_size": 2},
        {"train.global_batch_size": 4},
    ),
    "all linear, and the head": (
        BASE | LORA | {"lora_target_linear": True, "lora_target_modules": ["lm_head", "q_proj"]},
        {"lora.targets": ("all-linear", "lm_head"), "lora.experts": "by_name"},
    ),
    "experts alone": (BASE | LORA | {"lora_target_parameters": EXPERTS}, {"lora.targets": (), "lora.experts": True}),
    "a share of the steps": (BASE | {"max_steps": 90, "eval_steps": 0.25}, {"eval.every": "25%"}),
    "ordinary tokens": (BASE | {"tokens": ["<w>"]}, {"model.add_words": ("<w>",), "model.add_tokens": ()}),
    "start and unknown tokens": (
        BASE | {"special_tokens": {"bos_token": "<b>", "unk_token": "<u>", "pad_token": "<p>"}},
        {"model.bos_token": "<b>", "model.unk_token": "<u>", "model.add_tokens": ("<b>", "<u>")},
    ),
    "thinking": (
        BASE | {"datasets": [BASE["datasets"][0] | {"field_thinking": "why"}]},
        {"data.reasoning_field": "why"},
    ),
    "a quoted false": (
        BASE | LORA | {"lora_target_linear": "True", "load_in_4bit": "false", "sample_packing": "false"},
        {"method": "lora", "train.global_batch_tokens": None},
    ),
    "unfrozen": (BASE | {"unfrozen_parameters": ["^lm_head.w"]}, {"model.train_only": (r"^lm_head\.w",)}),
    "its own evaluation data": (
        BASE | {"test_datasets": [OWN_TEST]},
        {"eval.config": "b", "eval.files": ("t.json",), "eval.messages_field": "turns"},
    ),
    "neat packing": (FACTORY | {"neat_packing": True, "cutoff_len": 11}, {"train.global_batch_tokens": 8 * 8 * 10}),
    "the router's loss": (
        FACTORY | {"moe_aux_loss_coef": 0.5},
        {"model.router_loss": True, "model.config": {"router_aux_loss_coef": 0.5}},
    ),
    "DPO from an adapter": (
        FACTORY | {"stage": "dpo", "adapter_name_or_path": "org/sft", "lora_dropout": 0.1},
        {"reference": "a/b", "model.adapter": "org/sft", "lora.dropout": 0},
    ),
    "ORPO": (FACTORY | {"stage": "dpo", "pref_loss": "orpo"}, {"orpo.likelihood": "response"}),
    "the last blocks": (FACTORY | {"finetuning_type": "freeze"}, {"method": "full", "model.train_only": ("last:2",)}),
    "an evaluation set": (
        FACTORY | {"eval_dataset": "far"},
        {"eval.config": "b", "eval.split": "test", "eval.prompt_field": "q", "data.too_long": "shorten"},
    ),
}


@pytest.mark.parametrize("name", MEANINGS)
def test_keys_mean_what_they_mean_there(name):
    """`benchmarks.import_agreement` has the tools themselves confirm these."""
    config, expected = MEANINGS[name]
    spec, result = from_config(config, "--devices", 8)
    assert ({key: spec.get(key) for key in expected}, result.err) == (expected, "")


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (BASE | {"resume_from_checkpoint": "out/checkpoint-5"}, "resume_from_checkpoint"),
        (BASE | {"streaming": True}, "streaming"),
        (
            BASE | {"datasets": None, "pretraining_dataset": [{"path": "org/set", "type": "pretrain"}]},
            "pretraining_dataset",
        ),
        (BASE | {"processor_type": "AutoProcessor", "image_size": 512}, "image_size"),
        (BASE | {"chat_template": "qwen3"}, "chat_template"),
        (BASE | {"deepspeed": {"optimizer": {"type": "Lamb"}}}, "deepspeed"),
        (BASE | {"accelerator_config": {"split_batches": True}}, "accelerator_config"),
        (FACTORY | {"template": "vicuna"}, "template"),
        (FACTORY | {"packing": True}, "packing"),
        (FACTORY | {"train_on_prompt": "false"}, "train_on_prompt"),
    ],
)
def test_what_would_give_another_run_is_flagged(config, key):
    assert f"may differ: {key}: " in from_config(config)[1].err


def test_image_configs_keep_their_files_their_size_limit_and_what_is_frozen():
    spec, result = from_config(FACTORY | {"image_max_pixels": 4096}, entry={"columns": {"images": "photos"}})
    assert (spec.data.image_field, spec.data.media_dir) == ("photos", str(Path("data").absolute()))
    assert (spec.data.max_image_pixels, spec.model.train_towers, result.err) == (4096, False, "")
    sees = BASE | LORA | {"processor_type": "AutoProcessor", "skip_prepare_dataset": True, "lora_target_linear": True}
    for frozen in (False, True):
        spec, result = from_config(sees | {"freeze_mm_modules": frozen})
        assert (spec.model.train_towers, result.err) == (not frozen, "")


@pytest.mark.parametrize(
    ("config", "steps", "warmup"),
    [
        (BASE, 230, 6),
        (BASE, 9000, 100),
        (BASE | {"warmup_ratio": 0.1}, 19, 2),
        (FACTORY | {"warmup_ratio": 0.1, "lr_scheduler_type": "cosine"}, 21, 3),
        (FACTORY | {"warmup_steps": 4, "lr_scheduler_type": "warmup_stable_decay"}, 23, 4),
    ],
)
def test_learning_rates_are_those_of_transformers_schedules(config, steps, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    if config.get("lr_scheduler_type") == "warmup_stable_decay":
        theirs = transformers.get_wsd_schedule(optimizer, warmup, num_stable_steps=6, num_decay_steps=13)
    else:
        theirs = transformers.get_cosine_schedule_with_warmup(optimizer, warmup, steps)
    train = from_config(config)[0].train
    ours = [learning_rate(train, step + 1, steps) for step in range(steps)]
    assert ours == pytest.approx([theirs.lr_lambdas[0](step) for step in range(steps)], abs=1e-12)


def test_llama_factory_reads_only_declared_columns_in_the_layout_that_it_names(shown, world):
    row = {"instruction": "Q", "input": "I", "output": "A", "system": "S", "history": [["H", "J"]]}
    save("data/rows.jsonl", lines([row]))
    tokens = ["recipe=recipe.yaml", "model.add_tokens=<|im_start|>,<|im_end|>"]
    (tokenizer := tiny.tokenizer()).add_tokens(["<|im_start|>", "<|im_end|>"])
    for entry, asked in (({}, "Q\nI"), ({"columns": {"prompt": "instruction", "response": "output"}}, "Q")):
        from_config(FACTORY | {"template": "qwen3_nothink"}, entry=entry)
        expected = f"<|im_start|>user\n{asked}<|im_end|>\n<|im_start|>assistant\n⟦A<|im_end|>\n⟧"
        assert shown(None, *tokens, tokenizer=tokenizer) == [expected]


def test_llama_factory_trains_the_answers_of_a_declared_history(shown):
    save("data/rows.jsonl", lines([{"instruction": "Q", "output": "A", "history": [["H", "J"]]}]))
    from_config(FACTORY, entry={"columns": {"prompt": "instruction", "response": "output", "history": "history"}})
    trained = shown(None, "recipe=recipe.yaml", "model.chat_template=plain", "model.eos_token=null")
    assert trained == ["<s>User:\nH\nAssistant:\n⟦J</s>⟧\nUser:\nQ\nAssistant:\n⟦A</s>⟧"]


def test_a_templates_file_is_found_from_where_the_config_was_run():
    save("mine.jinja", "{{ messages }}")
    assert from_config(BASE | {"chat_template_jinja": "mine.jinja"})[0].model.chat_template == "{{ messages }}"


def test_a_configs_text_stays_text_and_its_secrets_stay_out():
    spec, result = imported('base_model: "a/${b}"\n"x\\nmethod: lora": 1\nhf_api_key: abc123\nhf_hub_token: abc123')
    assert (spec.model.name, spec.method) == ("a/${b}", "full")
    assert "abc123" not in result.text


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("base_model: a/b\nrl: ebft", "rl: ebft, which launch does not have"),
        ("base_model: a/b\nrl: grpo", "no trl.reward_funcs"),
        ("base_model: a/b\nsequence_len: [1]", "sequence_len has a value"),
        ("base_model: a/b\nlearning_rate: -1", "gives no valid recipe: .*train.lr"),
        ("model_name_or_path: a/b\nexport_dir: c", "trains nothing"),
        ("model_name_or_path: a/b\ndataset: c\ndo_train: false", "trains nothing"),
        ("base_model: &a0 a\n" + "".join(f"k{n}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "expands to more"),
        ("compute_environment: LOCAL_MACHINE", "neither an Axolotl config"),
        ("base_model: [", "line 1: not valid YAML"),
    ],
)
def test_what_gives_no_recipe_is_refused(text, reason):
    Path("config.yml").write_text(text)
    assert re.search(reason, refused("import", "config.yml"))


GRPO = """
base_model: org/model
rl: grpo
trl:
  beta: 0.01
  max_completion_length: 100
  num_generations: 4
  loss_type: dr_grpo
  num_iterations: 2
  top_p: 0.9
  use_vllm: true
  reward_funcs: [marks.correct, org/judge]
  reward_weights: [1, 0.5]
vllm: {gpu_memory_utilization: 0.4}
datasets: [{path: org/sums, type: marks.as_prompts}]
micro_batch_size: 6
gradient_accumulation_steps: 2
learning_rate: 5e-6
max_steps: 40
warmup_steps: 6
"""


def test_an_axolotl_grpo_config_counts_prompts_and_flags_what_would_bias_it():
    Path("marks.py").touch()
    spec, result = imported(GRPO, "--devices", 2)
    rl = spec.get("rl")
    assert rl.reward == (f"{Path('marks.py').absolute()}:correct", "org/judge")
    assert (rl.reward_weights, rl.max_tokens, rl.group_size, spec.get("kl.beta")) == ((1, 0.5), 100, 4, 0.01)
    assert (rl.loss, rl.scale_advantages) == ("dr_grpo", True)  # Axolotl scales them unless told not to
    assert spec.train.global_batch_size == 6 * 2 * 2 // 4
    assert (rl.updates, spec.train.steps, spec.train.warmup) == (2, 20, "3steps")
    assert "trl.top_p" in result.err
    assert "marks.as_prompts" in result.err
    assert "vllm" not in result.err
