"""The tiny models and model-written rows that both programs get."""

import json
import random
import re
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

MAX_LENGTH = 160
CONTROL = re.findall(
    r"\S+",
    "<|im_start|> <|im_end|> <|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|> <|end_of_text|> <|endoftext|> "
    "<start_of_turn> <end_of_turn> <|system|> <|user|> <|assistant|> <|end|> <｜User｜> <｜Assistant｜> "
    "<|turn> <turn|> "
    "<|START_OF_TURN_TOKEN|> <|END_OF_TURN_TOKEN|> <|SYSTEM_TOKEN|> <|USER_TOKEN|> <|CHATBOT_TOKEN|> <|eot|> "
    "<|finetune_right_pad_id|> <|startoftext|>",
)
OWN_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' }}"
    "{{ '(' + message.thinking + ')' if message.thinking }}{{ message.content + eos_token + '\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
_WORDS = "the a fern moss river stone bright slow water green under carries folds seven small and quietly grows"
_FRAMES = (
    "Below is an instruction that describes a task, paired with an input that provides further context. Write a "
    "response that appropriately completes the request.\n\n### Instruction:\n### Input:\n### Response:\n"
    "You are Qwen, created by Alibaba Cloud. You are a helpful assistant. user assistant system model"
)
_SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "initializer_range": 0.08}
_SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 512}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "deep": ("llama", {"num_hidden_layers": 16, "hidden_size": 32}),
    "mixture": ("qwen3_moe", _EXPERTS),
}


def _sentence(draw: random.Random, most: int) -> str:
    return " ".join(draw.choices(_WORDS.split(), k=draw.randint(3, most))).capitalize() + "."


def _tokenizer(is_sentencepiece: bool, eos: str) -> Any:
    draw, special = random.Random(0), ["<unk>", "<s>", "</s>", "<pad>", *CONTROL]
    texts = [_FRAMES] * 20 + [_sentence(draw, 12) for _ in range(200)]
    backend = Tokenizer(models.BPE())
    if is_sentencepiece:
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        alphabet = [chr(code) for code in range(33, 127)] + ["\n"]
    else:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(
        vocab_size=500, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    named = {"bos_token": "<s>", "eos_token": eos, "unk_token": "<unk>", "pad_token": "<pad>"}
    named["padding_side"] = "right"  # behind padding on its left, BOS would be a target in some batches
    if is_sentencepiece:
        saved = json.loads(backend.to_str())["model"]
        merges = [tuple(each) for each in saved["merges"]]
        tokenizer = transformers.LlamaTokenizer(vocab=saved["vocab"], merges=merges, add_bos_token=True, **named)
        tokenizer.add_tokens(special, special_tokens=True)
        return tokenizer
    backend.post_processor = processors.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named)


@cache
def model_folder(root: Path, name: str, is_sentencepiece: bool, eos: str) -> Path:
    """A SentencePiece tokenizer starts texts with BOS, as Llama's does. The other does not, as Qwen's."""
    folder = root / f"model-{model_folder.cache_info().currsize}"
    tokenizer, (kind, changes) = _tokenizer(is_sentencepiece, eos), MODELS[name]
    tokenizer.chat_template = OWN_TEMPLATE
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **_SHAPE | ids | changes)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def exchanges(count: int, seed: int, has_long_rows: bool = True) -> list[dict[str, Any]]:
    """Parts to make any format of. Some rows are too long, in the prompt, the answer or both, and one is repeated."""
    draw, rows = random.Random(seed), []
    for number in range(count):
        long_prompt, long_answer = (has_long_rows and number % 23 in some for some in ((7, 15), (11, 15)))
        rows.append(
            {
                "system": _sentence(draw, 5) if number % 3 == 0 else "",
                "history": [[_sentence(draw, 6), _sentence(draw, 6)] for _ in range(number % 4 // 2)],
                "prompt": f"{seed}-{number} " + " ".join(_sentence(draw, 9) for _ in range(30 if long_prompt else 1)),
                "input": _sentence(draw, 6) if number % 2 else "",
                "answer": " ".join(_sentence(draw, 12) for _ in range(25 if long_answer else 1)),
                "other": _sentence(draw, 12),
                "thought": _sentence(draw, 5),
                "is_good": number % 3 != 1,
            }
        )
    return [*rows[:-1], rows[0]]


def messages(row: dict[str, Any], role: str, content: str, user: str, assistant: str) -> list[dict[str, str]]:
    said = [("system", row["system"])] if row["system"] else []
    for asked, answered in [*row["history"], (row["prompt"], row["answer"])]:
        said += [(user, asked), (assistant, answered)]
    return [{role: speaker, content: text} for speaker, text in said]


def write(file: Path, rows: list[dict[str, Any]]) -> str:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(file)
