"""A small copy of an architecture: the same kinds of layer, a few of each, and narrow."""

import copy
import math
import re
import sys
from typing import Any

import torch

from launcher.errors import Refusal
from launcher.models.config import parts
from launcher.models.loading.load import build
from launcher.models.towers import drop_towers

_MOST_PARAMETERS, _MOST_WITH_TOWERS = 60_000_000, 300_000_000
_CAPS = {
    **dict.fromkeys(("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "intermediate_size_mlp"), 128),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 64),
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank"), 64),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
    **dict.fromkeys(("mamba_num_heads", "ssm_state_size", "mamba_d_state", "chunk_size", "mamba_chunk_size"), 8),
    "num_experts_per_tok": 2,
    "depth": 1,
}
_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size")
_LAYER_NUMBERS = re.compile(r"\w+_layer(s|_ids|_idxs|_indices)")
_WIDTH_OF_TEXT = ("out_hidden_size", "text_hidden_size")
_MAMBA = (("mamba_n_heads", "mamba_d_head", "mamba_expand"), ("num_heads", "head_dim", "expand"))
_HEADS = 2


def _cap(config: Any, name: str, most: int) -> None:
    value = getattr(config, name, None)
    if isinstance(value, int) and not isinstance(value, bool) and value > most:
        setattr(config, name, most)
    elif isinstance(value, list) and all(type(each) is int for each in value):
        setattr(config, name, [min(each, most) for each in value])


def _shrink_layers(config: Any) -> None:
    layers = getattr(config, "num_hidden_layers", None)
    if not isinstance(layers, int):
        return
    lists = {
        name: value for name, value in vars(config).items() if isinstance(value, list) and len(value) == layers > 2
    }
    firsts = [value.index(kind) for value in lists.values() for kind in value if len(set(map(str, value))) <= 4]
    kept = min(layers, max(2, max(firsts, default=0) + 1))
    if getattr(config, "num_kv_shared_layers", 0):  # the later layers reuse the keys of earlier ones of their kind
        kept = min(layers, 2 * kept)
        config.num_kv_shared_layers = kept // 2
    config.num_hidden_layers = kept
    for name, value in lists.items():
        setattr(config, name, value[:kept])
    for name, value in list(vars(config).items()):
        if _LAYER_NUMBERS.fullmatch(name) and name not in lists and isinstance(value, list):
            setattr(config, name, [each for each in value if type(each) is not int or each < kept])


def _shrink_width(config: Any) -> None:
    heads, width = getattr(config, "num_attention_heads", None), getattr(config, "hidden_size", None)
    if isinstance(heads, int) and isinstance(width, int) and heads > _HEADS and width > 128:
        # Heads keep their size, since rotary embeddings are laid out for it.
        grouped = (getattr(config, "num_key_value_heads", None) or heads) < heads
        config.num_attention_heads, config.hidden_size = _HEADS, _HEADS * (width // heads + width // heads % 2)
        _cap(config, "num_key_value_heads", 1 if grouped else _HEADS)
        _cap(config, "word_embed_proj_dim", config.hidden_size)
    elif heads is None:
        _cap(config, "hidden_size", 128)
    for name, most in _CAPS.items():
        _cap(config, name, most)
    for count, size, expansion in _MAMBA:
        if all(hasattr(config, name) for name in (count, size, expansion)) and not getattr(config, "mamba_d_ssm", None):
            inner = getattr(config, expansion) * config.hidden_size
            setattr(config, size, math.gcd(inner, getattr(config, size)))
            setattr(config, count, inner // getattr(config, size))
            _cap(config, "n_groups", 1)
            _cap(config, "mamba_n_groups", 1)


def _shrink_part(config: Any) -> None:
    """Some configs give single layers settings of their own."""
    by_layer = config.to_dict()["per_layer_config"] if getattr(config, "is_heterogeneous", False) else {}
    if by_layer:
        config.per_layer_config = None
    _shrink_layers(config)
    _shrink_width(config)
    if by_layer:
        heads = {
            name: getattr(config, name)
            for name in ("num_attention_heads", "num_key_value_heads")
            if hasattr(config, name)
        }
        config.per_layer_config = {
            int(layer): {name: heads.get(name, value) for name, value in settings.items()}
            for layer, settings in by_layer.items()
            if int(layer) < config.num_hidden_layers
        }


def shrink(
    config: Any, trust_remote_code: bool, vocabulary: int | None, window: int, narrow_towers: bool = True
) -> Any:
    """The small config. With `vocabulary`, that shrinks too; attention windows are cut to `window` tokens."""
    small = copy.deepcopy(config)
    for part in parts(small):
        if narrow_towers or part is small.get_text_config():
            _shrink_part(part)
        else:
            _shrink_layers(part)
            _cap(part, "depth", 1)
        for name in _WINDOWS if part is small.get_text_config() else ():
            _cap(part, name, window)
        if vocabulary:
            for name in ("vocab_size", "vocab_size_per_layer_input", "unpadded_vocab_size"):
                _cap(part, name, vocabulary)
            for name in ("pad_token_id", "bos_token_id", "eos_token_id"):
                _cap(part, name, vocabulary - 1)
    for part in parts(small):
        for name in _WIDTH_OF_TEXT:
            _cap(part, name, getattr(small.get_text_config(), "hidden_size", sys.maxsize))
    with torch.device("meta"):
        model = build(small, torch.float32, trust_remote_code)
    whole = model.num_parameters(exclude_embeddings=True)
    drop_towers(model)
    beyond_vocabulary = model.num_parameters(exclude_embeddings=True) - model.get_input_embeddings().weight.numel()
    if beyond_vocabulary > _MOST_PARAMETERS or whole > _MOST_WITH_TOWERS:
        raise Refusal(f"a {config.model_type} model could not be shrunk below {whole:,} parameters.")
    return small
