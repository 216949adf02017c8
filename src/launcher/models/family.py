"""Whether a model is a decoder, an encoder or both. That decides which kind of task trains it."""

from typing import Any

import torch
import transformers

from launcher.errors import Refusal
from launcher.models.classifiers import SCORE
from launcher.models.config import find_config
from launcher.models.heads import head_of
from launcher.models.heads.score import ScoreHead
from launcher.models.towers import whole_class
from launcher.spec.schema import Family, Model, Spec


def family_of(config: Any, model: Model) -> Family:
    if config.is_encoder_decoder:
        return "encoder_decoder"
    if model.config.get("is_decoder", getattr(config, "is_decoder", False)):
        return "decoder"
    kind, own_code = type(config), getattr(config, "auto_map", None) or {}
    if kind in transformers.MODEL_FOR_MASKED_LM_MAPPING or "AutoModelForMaskedLM" in own_code:
        return "encoder"
    writes = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in own_code
    classifies = kind in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    classifies |= "AutoModelForSequenceClassification" in own_code
    return "encoder" if classifies and not (writes or whole_class(config)) else "decoder"


def _has_own_kind_of_head(config: Any) -> bool:
    """XLNet can write, and yet classifies as encoders do: with more than a linear layer on its last token."""
    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING or whole_class(config):
        return False
    with torch.device("meta"):
        return not hasattr(transformers.AutoModelForSequenceClassification.from_config(config), SCORE)


def with_family(spec: Spec) -> Spec:
    """A decoder's recipe stays as it is."""
    model = spec.model
    config = find_config(model.name or "", model.revision, model.trust_remote_code)[0]
    family = family_of(config, model)
    if family == "decoder" and isinstance(head_of(spec), ScoreHead) and _has_own_kind_of_head(config):
        family = "encoder"
    if model.family != "auto" and (model.family == "encoder_decoder") != (family == "encoder_decoder"):
        raise Refusal(
            f"model.family is {model.family}, and {config.model_type} is of the family {family}.", "Use auto."
        )
    return spec if model.family != "auto" or family == "decoder" else spec.replace({"model.family": family})
