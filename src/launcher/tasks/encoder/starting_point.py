"""What a recipe takes from an encoder that it starts from, and what it refuses about one."""

import copy
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from launcher.errors import Refusal
from launcher.models.embedding import embedder_of
from launcher.models.heads import head_of
from launcher.models.loading.prequantized import stored_format
from launcher.spec.keys import all_keys
from launcher.spec.schema import Data, Spec
from launcher.tasks.encoder import stock
from launcher.tasks.head_classes import with_classes_of_head

_FOR_DECODERS = (
    *("model.adapter", "model.chat_template", "model.add_tokens", "model.add_words", "model.vocabulary_multiple"),
    *("model.bos_token", "model.unk_token", "model.media", "model.train_towers", "model.router_loss"),
    *("lora.untie_head", "lora.experts", "data.train_after_end", "data.tokenise_apart", "data.windows"),
    *("data.context_on_next_line", "data.special_tokens", "speed.liger", "speed.fp8"),
)
_NEVER_ON = ("memory.packing", "memory.chunked_loss", "memory.tiled_mlp", "speed.fused")
_DEPTHS = ("num_hidden_layers", "num_decoder_layers", "decoder_layers")
_BY_LENGTH = ("big_bird", "reformer")  # only long inputs get their sparse attention, whose pattern follows the length
_ROUNDING = 1e-5


def check_recipe(spec: Spec) -> None:
    objective, name, config = spec.chosen_objective, spec.model.name, stock.base_config(spec)
    what = "objective=embed" if stock.embeds(spec) else f"a {config.model_type} model"
    unread = [key for key in _FOR_DECODERS if spec.get(key) != all_keys()[key].default]
    unread += [key for key in _NEVER_ON if spec.get(key) is True]
    unread += ["parallel.context"] if spec.parallel.context not in ("auto", 1) else []
    unread += ["data.train_on"] if spec.data.train_on == "all" else []
    if unread:
        raise Refusal(f"{unread[0]} is for causal language models, and not for {what}.", f"Unset it: ~{unread[0]}")
    if head_of(spec).predicts_tokens and spec.model.family == "encoder":
        raise Refusal(
            f"{name} is an encoder, which writes no text for objective={spec.objective} to train.",
            "Use objective=classify, reward or embed. Set is_decoder in model.config to make it write.",
        )
    if head_of(spec).predicts_tokens and not (objective.suits_encoder_decoders and not spec.needs_reference):
        raise Refusal(
            f"objective={spec.objective}{' with a reference' if spec.needs_reference else ''} needs a causal language "
            f"model, and {name} is a sequence-to-sequence one.",
            "Use objective=sft, classify, reward or embed.",
        )
    if stored := stored_format(config):
        raise Refusal(f"{name} is stored in {stored}.", "Give the model that it was made from, with method=qlora.")


def check_proof_can_run(spec: Spec) -> None:
    if stock.embeds(spec) and not find_spec("sentence_transformers"):
        raise Refusal(
            "the result of objective=embed is proved in sentence-transformers, which is not installed.",
            "Run: pip install sentence-transformers",
        )


def most_tokens(spec: Spec, empty: Any) -> int | None:
    """What the model has positions for. RoBERTa's kind starts counting behind the padding token."""
    limit = getattr(empty.config.get_text_config(), "max_position_embeddings", None)
    if not limit or limit < 0:
        return None
    tables = (each for name, each in empty.named_modules() if name.endswith("position_embeddings"))
    skipped = (
        each.padding_idx + 1 for each in tables if isinstance(each, nn.Embedding) and each.padding_idx is not None
    )
    return int(limit - max(skipped, default=0))


def padding_changes_outputs(spec: Spec) -> bool:
    """Tried on a thin copy with random weights. XLNet reads the last position, and FNet mixes all of them."""
    config = copy.deepcopy(stock.config_of(spec, ("a", "b")))
    if config.model_type in _BY_LENGTH:
        return True
    for name in (each for each in _DEPTHS if hasattr(config, each) and not hasattr(config, "layer_types")):
        with suppress(NotImplementedError):  # Funnel's depth follows from its blocks
            setattr(config, name, 1)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = stock.from_config(spec, config).eval()
        ids, pad = torch.arange(5, 18)[None], getattr(config, "pad_token_id", None) or 0
        padded = nn.functional.pad(ids, (0, 6), value=pad)
        mask = (torch.arange(padded.shape[1]) < ids.shape[1]).long()[None]
        alone = model(input_ids=ids, attention_mask=torch.ones_like(ids), output_hidden_states=True)
        beside = model(input_ids=padded, attention_mask=mask, output_hidden_states=True)
    # One layer may carry the padding only to the tokens beside it, and so not yet to the head.
    pairs = [(alone[0], beside[0]), (alone.hidden_states[-1], beside.hidden_states[-1])]
    return any((own - other[:, : own.shape[1]]).abs().max() > _ROUNDING * own.abs().max() for own, other in pairs)


def resolved(spec: Spec, has_begun: bool) -> Spec:
    """With a length that the model can take, with a trained head's classes, and with no padding where that counts."""
    check_recipe(spec)
    length = spec.data.max_length
    if stock.embeds(spec) and length == Data().max_length and not has_begun:
        length = min(length, embedder_of(spec).max_length or length)
    spec = spec.replace({"data.max_length": min(length, most_tokens(spec, stock.empty(spec, ("a", "b"))) or length)})
    if spec.model.family == "encoder" and padding_changes_outputs(spec):
        spec = spec.replace({"memory.micro_batch_tokens": 1})
    return spec if has_begun else with_classes_of_head(spec, stock.base_config(spec), {})
