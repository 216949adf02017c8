"""A multimodal model's image and audio towers. A run on text leaves them in the files until the result is written."""

from collections.abc import Collection, Iterator
from typing import Any, get_args

import transformers
from torch import nn
from transformers import PreTrainedModel

from launcher.models.classifiers import SCORE
from launcher.models.vocabulary import embedding_names
from launcher.spec.schema import Medium


def is_multimodal(config: Any) -> bool:
    return bool(getattr(config, "sub_configs", None)) and config.get_text_config() is not config


def whole_class(config: Any) -> Any | None:
    """transformers' auto class for this checkpoint with its towers, if it has one."""
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    # The others of this kind are several models in one, which also speak.
    if (
        is_multimodal(config)
        and "text_config" in config.sub_configs
        and type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
    ):
        return transformers.AutoModelForMultimodalLM
    return None


def media_of(config: Any) -> tuple[Medium, ...]:
    """What it takes beside text. One class may serve checkpoints with and without a tower."""
    if not (is_multimodal(config) and whole_class(config)):
        return ()
    taken = transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config)].input_modalities
    parts = {"image": "vision_config", "audio": "audio_config"}
    return tuple(kind for kind in get_args(Medium) if kind in taken and getattr(config, parts[kind], True) is not None)


def language_modules(model: Any) -> dict[str, nn.Module]:
    """Modules by name, without the vision and audio towers that text never reaches."""
    modules = dict(model.named_modules())
    if not is_multimodal(getattr(model, "config", None)):
        return modules
    heads = (model.get_output_embeddings(), getattr(model, SCORE, None))
    reached = {*model.get_decoder().modules(), model.get_input_embeddings(), *heads}
    return {name: module for name, module in modules.items() if module in reached}


def _unused_encoders(model: Any, media: Collection[str]) -> list[nn.Module]:
    found = (model.get_encoder(modality=kind) for kind in get_args(Medium) if kind not in media)
    return [each for each in found if each not in (model, None)]


def reached_modules(model: Any, media: Collection[str]) -> dict[str, nn.Module]:
    """Modules by name, as far as text and these media reach."""
    if not media:
        return language_modules(model)
    unused = {inner for encoder in _unused_encoders(model, media) for inner in encoder.modules()}
    return {name: module for name, module in model.named_modules() if module not in unused}


def tower_modules(model: Any) -> set[nn.Module]:
    """All that is not the language model, projectors included."""
    return set(model.modules()) - set(language_modules(model).values())


def outside_towers(root: nn.Module) -> Iterator[Any]:
    """Quantising, fusions and tiling are proved on the language model, so they leave a `LanguageModel`'s towers be."""
    towers = getattr(root, "towers", ())
    return (module for module in root.modules() if module not in towers)


def text_name(name: str) -> str:
    """A layer's name as a text-only class has it, so that one pattern serves whichever class a checkpoint loads as."""
    return name.replace("language_model.", "")


def drop_towers(model: Any, kept: Collection[str] = ()) -> None:
    """But those of the `kept` media. They lose their weights and keep their attributes, which a pass may read."""
    for part in _unused_encoders(model, kept) if kept else [model]:
        _drop_unreached(part, set(language_modules(model).values()))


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
