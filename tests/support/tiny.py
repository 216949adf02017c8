"""Tiny models with random weights, and rows to train them on."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

BOS, EOS = 1, 2
# An odd vocabulary and MLP width, so that some parameters do not divide by the ranks.
SHAPE = {
    "vocab_size": 259,
    "hidden_size": 32,
    "intermediate_size": 51,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": 0,
}
ARCHITECTURES = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "qwen2": {},
    "qwen3": {"head_dim": 8},
    "gemma2": {
        "head_dim": 8,
        "sliding_window": 5,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 4,
    },
    "gpt2": {"n_inner": 64},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 48},
}


def tokenizer():
    symbols = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>")


def config(kind="llama", **changes):
    return AutoConfig.for_model(kind, **SHAPE | ARCHITECTURES.get(kind, {}) | changes)


def save_model(folder, kind="llama", seed=0, dtype=torch.float32, **changes):
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(config(kind, **changes), dtype=dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def rows(count, seed=0):
    chance = random.Random(seed)

    def words(most):
        return " ".join(chance.choices(["red", "tea", "of", "seven", "a", "café"], k=chance.randint(1, most)))

    return [
        {"prompt": words(4), "response": words(7), "chosen": words(5) + "!", "rejected": words(5)} for _ in range(count)
    ]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path
