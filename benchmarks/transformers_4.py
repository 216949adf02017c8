"""The part of `other_programs` that runs under transformers 4. It imports nothing of this project."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "head_dim": 32,
    "initializer_range": 0.05,
}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 8192}
GEMMA_3 = {"layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 32}
# The model's type and settings, and the class of a SentencePiece tokenizer. The others take SmolLM2's byte pairs.
BASES: dict[str, tuple[str, dict[str, Any], str | None]] = {
    "llama-2": ("llama", {}, "LlamaTokenizerFast"),
    "llama-3": ("llama", {"rope_theta": 5e5, "rope_scaling": LLAMA_3, "max_position_embeddings": 131072}, None),
    "qwen-3": ("qwen3", {"rope_theta": 1e6, "tie_word_embeddings": True}, None),
    "gemma-2": ("gemma2", {"query_pre_attn_scalar": 32}, "GemmaTokenizerFast"),
    "gemma-3": ("gemma3_text", GEMMA_3 | {"num_hidden_layers": 6, "layer_types": None}, "GemmaTokenizerFast"),
}


def sentence_pieces(kind: str, text: Path, folder: Path) -> Any:
    import sentencepiece  # only the other environment has it

    is_gemma = kind.startswith("Gemma")
    ids = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "eos_piece": "<eos>", "bos_piece": "<bos>"}
    sentencepiece.SentencePieceTrainer.train(
        input=text,
        model_prefix=folder / "tokenizer",
        **{"model_type": "bpe", "vocab_size": 512, "byte_fallback": True, "normalization_rule_name": "identity"},
        **{"add_dummy_prefix": not is_gemma, "remove_extra_whitespaces": False, "minloglevel": 2},
        **(ids | {"user_defined_symbols": ["<start_of_turn>", "<end_of_turn>"]} if is_gemma else {}),
    )
    (folder / "tokenizer.vocab").unlink()
    return getattr(transformers, kind)(str(folder / "tokenizer.model"), from_slow=True, legacy=True)


def make_bases(root: str, text: str, byte_pairs: str) -> None:
    """As the hub has them: in the files that version 4 writes."""
    for name, (kind, settings, pieces) in BASES.items():
        (folder := Path(root, name)).mkdir(parents=True)
        tokenizer = (
            sentence_pieces(pieces, Path(text), folder)
            if pieces
            else transformers.AutoTokenizer.from_pretrained(byte_pairs)
        )
        ids = {f"{each}_token_id": getattr(tokenizer, f"{each}_token_id") for each in ("bos", "eos", "pad")}
        config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **SHAPE | ids | settings)
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)


@torch.no_grad()
def run(folder: str, texts: str, out: str) -> None:
    """Each text's tokens and logits. Either version of transformers runs this."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    tokens = [tokenizer(text, return_tensors="pt")["input_ids"] for text in json.loads(texts)]
    torch.save([(ids, model(ids).logits) for ids in tokens], out)


if __name__ == "__main__":
    {"make": make_bases, "run": run}[sys.argv[1]](*sys.argv[2:])
