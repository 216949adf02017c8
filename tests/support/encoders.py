"""Tiny encoders and sequence-to-sequence models with random weights."""

import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModel, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

from launcher.check import tiny
from launcher.models.tokenizer import byte_tokenizer

_TOKENS = {"vocab_size": 259, "pad_token_id": 0, "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS}
_BERT = {"hidden_size": 32, "intermediate_size": 51, "num_hidden_layers": 2, "num_attention_heads": 4}
_BERT |= {"max_position_embeddings": 80, "initializer_range": 0.2}
SHAPES = {
    **dict.fromkeys(("bert", "roberta", "electra", "albert", "deberta-v2", "mpnet", "fnet", "convbert"), _BERT),
    "modernbert": _BERT | {"cls_token_id": tiny.BOS, "sep_token_id": tiny.EOS},
    "distilbert": {"dim": 32, "hidden_dim": 51, "n_layers": 2, "n_heads": 4, "initializer_range": 0.2},
    "xlnet": {"d_model": 32, "d_inner": 51, "n_layer": 2, "n_head": 4, "d_head": 8, "initializer_range": 0.2},
    "t5": {"d_model": 32, "d_ff": 51, "d_kv": 8, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
    "bart": {
        **{"d_model": 32, "init_std": 0.2, "encoder_ffn_dim": 51, "decoder_ffn_dim": 51, "max_position_embeddings": 80},
        **dict.fromkeys(("encoder_layers", "decoder_layers", "encoder_attention_heads", "decoder_attention_heads"), 2),
    },
}


def tokenizer(with_types):
    """One token a byte, between a start and an end token, as BERT's has them."""
    made = byte_tokenizer()
    made.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", tiny.BOS), ("</s>", tiny.EOS)]
    )
    names = ["input_ids", *(["token_type_ids"] if with_types else []), "attention_mask"]
    made.model_input_names = made.init_kwargs["model_input_names"] = names
    return made


def save(folder, kind, labels=None, writes=False, **changes):
    """With `labels`, it has a head with so many outputs. Its config asks for dropout, as real ones do."""
    torch.manual_seed(1)
    config = AutoConfig.for_model(
        kind, **_TOKENS | SHAPES[kind] | changes, **({"num_labels": labels} if labels else {})
    )
    auto = AutoModelForSeq2SeqLM if writes else AutoModelForSequenceClassification if labels else AutoModel
    auto.from_config(config).save_pretrained(folder)
    tokenizer(with_types=kind in ("bert", "electra", "albert", "xlnet", "fnet", "convbert")).save_pretrained(folder)
    return folder
