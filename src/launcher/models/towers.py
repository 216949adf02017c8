"""Multimodal checkpoints, tuned on text. Their towers stay in the files until the result is written."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from launcher.models.classifiers import SCORE
from launcher.models.vocabulary import embedding_names


def is_multimodal(config: Any) -> bool:
    return bool(getattr(config, "sub_configs", None)) and config.get_text_config() is not config


def language_modules(model: Any) -> dict[str, nn.Module]:
    """Modules by name, without the vision and audio towers that text never reaches."""
    modules = dict(model.named_modules())
    if not is_multimodal(getattr(model, "config", None)):
        return modules
    heads = (model.get_output_embeddings(), getattr(model, SCORE, None))
    reached = {*model.get_decoder().modules(), model.get_input_embeddings(), *heads}
    return {name: module for name, module in modules.items() if module in reached}


def text_name(name: str) -> str:
    """A layer's name as a text-only class has it, so that one pattern serves whichever class a checkpoint loads as."""
    return name.replace("language_model.", "")


def drop_towers(model: Any) -> None:
    """They lose their weights and keep their attributes, which a pass on text may read."""
    _drop_unreached(model, set(language_modules(model).values()))


def _drop_unreached(module: nn.Module, reached: set[nn.Module]) -> None:
    if not reached.isdisjoint(module.modules()):
        for child in module.children() if module not in reached else ():
            _drop_unreached(child, reached)
        return
    # Some models embed the tokens of other media, and look all tokens up there.
    embeds = not isinstance(module, PreTrainedModel) and any(
        isinstance(each, nn.Embedding) for each in module.children()
    )
    for inner in () if embeds else module.modules():
        for name, _ in list(inner.named_parameters(recurse=False)):
            setattr(inner, name, None)


class Renamer:
    """From one class's names for a checkpoint's weights to another's.

    transformers loads some multimodal checkpoints as their language model alone, which has its layers elsewhere.
    """

    def __init__(self, source: Any, target: Any) -> None:
        self.moves = {} if type(source) is type(target) else dict(zip(_places(source), _places(target), strict=True))

    def __call__(self, name: str) -> str:
        for old, new in self.moves.items():
            if f"{name}.".startswith(f"{old}."):
                return new + name.removeprefix(old)
        return name


def _places(model: Any) -> tuple[str, str]:
    """Of the language model's layers and of its head."""
    inputs, head = embedding_names(model)
    return inputs.rpartition(".")[0], head
