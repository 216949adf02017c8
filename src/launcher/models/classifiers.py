"""A head that scores a whole sequence, named and shaped as in transformers' sequence classifiers."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoModelForSequenceClassification
from transformers.modeling_layers import GenericForSequenceClassification

from launcher.errors import Refusal, first_line

SCORE = "score"
PROBLEM_TYPES = {"multi_label": "multi_label_classification", "regression": "regression"}
"""transformers' names. Its pipelines choose a sigmoid, a softmax or nothing by these."""
HEAD_SETTINGS = ("id2label", "label2id", "pad_token_id", "problem_type")
"""What a classifier's config has beyond its base's."""


def add_score_head(model: Any, outputs: int, stored: Sequence[Tensor] = ()) -> None:
    """In place of the output embeddings. It starts from the `stored` one, where the model is a classifier already."""
    head = nn.Linear(model.get_output_embeddings().weight.shape[1], outputs, bias=False)
    nn.init.normal_(head.weight, std=getattr(model.config.get_text_config(), "initializer_range", 0.02))
    for weight in stored:
        if weight.shape != head.weight.shape:
            raise Refusal(
                f"the model has a head with {len(weight)} outputs, and this job needs {outputs}.",
                "Start from its base.",
            )
        head.weight.data = weight.clone()
    model.set_output_embeddings(nn.Identity())
    setattr(model, SCORE, head)


def pad_token(tokenizer: Any) -> int:
    """transformers scores the last token that is not this one."""
    return int(tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id)


def appended_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer itself puts behind a text, such as an end token. A classifier is then read there."""
    encoding = tokenizer.backend_tokenizer.encode("a")
    last = max(at for at, sequence in enumerate(encoding.sequence_ids) if sequence is not None)
    return list(encoding.ids[last + 1 :])


def head_settings(classes: Sequence[str], pad: int | None, problem: str) -> dict[str, Any]:
    numbered = dict(enumerate(classes or ["LABEL_0"]))
    values = (numbered, {name: index for index, name in numbered.items()}, pad, PROBLEM_TYPES.get(problem))
    return {name: value for name, value in zip(HEAD_SETTINGS, values, strict=True) if value is not None}


def generic_bases(model: Any) -> tuple[type, type] | None:
    """Most multimodal models have no classifier of their own in transformers. These two of its classes make one."""
    config = model.config
    if config.get_text_config() is config or type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return None
    family = next(kind for kind in type(model).__mro__ if kind.__name__.endswith("PreTrainedModel"))
    return GenericForSequenceClassification, family


def as_classifier(model: Any, settings: dict[str, Any], trust_remote_code: bool) -> Any:
    """transformers' own class around the same decoder, and a head that is still to be filled."""
    config = copy.deepcopy(model.config)
    config.update(settings)
    try:
        with torch.device("meta"):
            if bases := generic_bases(model):
                stock = type(bases[1].__name__.replace("PreTrainedModel", "ForSequenceClassification"), bases, {})(
                    config
                )
            else:
                stock = AutoModelForSequenceClassification.from_config(config, trust_remote_code=trust_remote_code)
    except ValueError as error:
        raise Refusal(f"transformers has no classifier for {config.model_type}: {first_line(error)[:100]}") from None
    head = getattr(stock, SCORE, None)
    is_same = type(stock.base_model) is type(model.base_model) and stock.base_model_prefix == model.base_model_prefix
    if not (is_same and isinstance(head, nn.Linear) and head.bias is None):
        raise Refusal(f"transformers' classifier for {config.model_type} is not a plain head on its language model.")
    setattr(stock, stock.base_model_prefix, model.base_model)
    head.weight = nn.Parameter(torch.zeros(head.weight.shape))
    stock.name_or_path = model.name_or_path
    return stock
