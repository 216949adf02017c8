"""`launch doctor` on what the installed libraries really print, so that a reworded error fails here."""

import importlib
import json
import traceback
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy

from support.doctor import examined


def llama(**settings):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes, **settings))


def written(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")
    return name


def model_folder(config):
    return Path(written("model/config.json", json.dumps(config))).parent


def tokenizer(world, **changes):
    loaded = transformers.AutoTokenizer.from_pretrained(world.model)
    for name, value in changes.items():
        setattr(loaded, name, value)
    return loaded


def arguments(**settings):
    return transformers.TrainingArguments("out", use_cpu=True, report_to="none", **settings)


def train(rows, **options):
    transformers.Trainer(llama(), arguments(), train_dataset=rows).train(**options)


def change_in_place():
    result = torch.ones(2, requires_grad=True).exp()
    result += 1
    result.sum().backward()


def backward_twice():
    loss = torch.ones(2, requires_grad=True).exp().sum()
    loss.backward()
    loss.backward()


def unscale_fp16():
    layer, scaler = nn.Linear(2, 2).half(), torch.amp.GradScaler("cpu")
    scaler.scale(layer.weight.float().sum()).backward()
    scaler.unscale_(torch.optim.SGD(layer.parameters()))


def load_other_optimizer():
    saved = torch.optim.SGD(nn.Linear(2, 2).parameters()).state_dict()
    torch.optim.SGD(nn.Linear(2, 2, bias=False).parameters()).load_state_dict(saved)


def load_pickle():
    torch.save(Path("a"), "args.bin")
    torch.load("args.bin")


IDS = torch.tensor([[1, 2, 3]])
ROWS = [{"input_ids": [1, 2, 3]}]

# The cause, and the mistake that has it.
MISTAKES = [
    ("token-past-embedding", lambda _: llama()(IDS + 20)),
    ("label-out-of-range", lambda _: llama()(IDS, labels=IDS + 20)),
    ("labels-of-other-shape", lambda _: llama()(IDS, labels=IDS[:, :2])),
    ("no-gradient", lambda _: llama().requires_grad_(False)(IDS, labels=IDS).loss.backward()),
    ("no-gradient", lambda _: torch.optim.AdamW([])),
    ("dtype-mismatch", lambda _: nn.Linear(2, 2).bfloat16()(torch.ones(1, 2))),
    ("in-place-change", lambda _: change_in_place()),
    ("backward-twice", lambda _: backward_twice()),
    ("fp16-weights", lambda _: unscale_fp16()),
    ("meta-tensor", lambda _: nn.Linear(2, 2, device="meta").to("cpu")),
    ("weights-still-sharded", lambda _: nn.functional.embedding(IDS, torch.empty(0))),
    ("host-memory", lambda _: torch.empty(2**50)),
    ("no-launcher", lambda _: torch.distributed.init_process_group("gloo")),
    ("no-launcher", lambda _: torch.distributed.get_rank()),
    ("label-out-of-range", lambda _: cross_entropy(torch.ones(1, 2), torch.tensor([2]))),
    ("weights-of-another-shape", lambda _: nn.Linear(2, 2).load_state_dict(nn.Linear(2, 3).state_dict())),
    ("checkpoint-of-other-model", lambda _: nn.Linear(2, 2).load_state_dict({"module.weight": torch.ones(2, 2)})),
    ("ragged-batch", lambda _: torch.stack([torch.ones(3), torch.ones(1)])),
    ("optimizer-of-other-model", lambda _: load_other_optimizer()),
    ("package-missing", lambda _: importlib.import_module("never_installed")),
    ("bad-arguments", lambda _: transformers.HfArgumentParser(transformers.TrainingArguments).parse_dict({"lr": 1})),
    ("unsafe-pickle", lambda _: load_pickle()),
    ("damaged-weights", lambda _: safetensors.torch.load_file(written("w.safetensors", "version https://git-lfs"))),
    ("no-such-repository", lambda _: transformers.AutoConfig.from_pretrained("/absent/my/model")),
    ("hub-unreachable", lambda _: transformers.AutoConfig.from_pretrained("never/downloaded")),
    ("unknown-architecture", lambda _: transformers.AutoConfig.from_pretrained(model_folder({"model_type": "new"}))),
    ("model-files-missing", lambda _: transformers.AutoModel.from_pretrained(model_folder({"model_type": "llama"}))),
    ("wrong-model-class", lambda world: transformers.AutoModelForSeq2SeqLM.from_pretrained(world.model)),
    ("no-lora-targets", lambda _: peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["query_key_value"]))),
    ("no-pad-token", lambda world: tokenizer(world, pad_token=None)(["a", "a b"], padding=True)),
    ("no-chat-template", lambda world: tokenizer(world, chat_template=None).apply_chat_template([{"role": "user"}])),
    ("ragged-batch", lambda _: transformers.default_data_collator([*ROWS, {"input_ids": [1]}])),
    ("no-labels", lambda _: train(ROWS)),
    ("no-checkpoint", lambda _: train(ROWS, resume_from_checkpoint=True)),
    ("precision-conflict", lambda _: arguments(fp16=True, bf16=True)),
    ("not-an-adapter", lambda _: peft.PeftConfig.from_pretrained(model_folder({}))),
    ("labels-of-other-shape", lambda _: nn.BCEWithLogitsLoss()(torch.ones(2, 3), torch.ones(2))),
    ("no-lora-targets", lambda _: peft.get_peft_model(nn.Sequential(nn.Linear(2, 2)), peft.LoraConfig())),
    ("model-files-missing", lambda _: transformers.AutoConfig.from_pretrained(model_folder({"type": "policy"}))),
]


@pytest.mark.parametrize(("cause", "mistake"), MISTAKES, ids=[cause for cause, _ in MISTAKES])
def test_a_real_error_is_named(cause, mistake, world):
    try:
        mistake(world)
    except Exception:
        printed = traceback.format_exc()
    else:
        pytest.fail("the library accepts this now")
    # As torchrun shows it: each line with its rank, and then its own account of the exit.
    log = "".join(f"[rank1]: {line}\n" for line in printed.splitlines())
    findings = examined(a_log=f"{log}failed (exitcode: 1) local_rank: 1 (pid: 7) of binary: python\n")
    assert [(each["id"], each["severity"]) for each in findings] == [(cause, "error")], printed


def own_words(finding):
    return f"{finding['message'].partition(' says: ')[0]} {finding['fix']}"


@pytest.mark.parametrize(
    ("name", "saved", "built", "words"),
    [
        ("q_proj", (0,), (8, 8), "saved under ZeRO-3"),
        ("q_proj", (8, 8), (0,), "already cut into shards"),
        ("lora_A", (16, 8), (4, 8), "another rank"),
        ("embed_tokens", (17, 8), (16, 8), "tokens were added"),
        ("norm", (9,), (8,), "other shapes"),
    ],
)
def test_the_shapes_tell_why_weights_do_not_load(name, saved, built, words):
    model = nn.ModuleDict({name: nn.ParameterDict({"weight": torch.zeros(built)})})
    with pytest.raises(RuntimeError) as error:
        model.load_state_dict({f"{name}.weight": torch.zeros(saved)})
    (finding,) = examined(a_log="".join(traceback.format_exception(error.value)))
    assert words in own_words(finding)
