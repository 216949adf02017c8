"""A multimodal model's processor, with the recipe's limit on an image's tokens among its own settings."""

import json
import shutil
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from transformers import AutoProcessor

from launcher.compat.transformers import foretold_image_tokens
from launcher.errors import Refusal, first_line
from launcher.models import hub
from launcher.spec.schema import Model, Spec

FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
# Sizes that bring out a processor's most tokens.
_LARGE = ((4096, 4096), (4096, 3072), (3072, 4096), (4096, 2048), (4096, 1024))
_STEPS_IN_A_HALVING, _HALVINGS = 8, 14


def processor_folder(model: Model) -> Path:
    """A starting adapter's own, if it has one: it was trained with those settings."""
    if model.adapter:
        folder = hub.snapshot(model.adapter, None, weights=True, marker="adapter_config.json")
        if any((folder / name).is_file() for name in FILES):
            return folder
    return hub.snapshot(model.name or "", model.revision, weights=False)


def stock_processor(folder: Path, trust_remote_code: bool) -> Any:
    try:
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        if "torchvision" in str(error).lower():
            fix = "Install the release that goes with your torch: pip install torchvision"
            raise Refusal(f"the processor in {folder} needs torchvision.", fix) from None
        raise Refusal(f"cannot load the processor in {folder}: {first_line(error)}") from None
    if not hasattr(processor, "tokenizer"):
        raise Refusal(
            f"{folder} has no processor, which is what turns images and audio into the model's inputs.",
            "Copy preprocessor_config.json and processor_config.json from its base.",
        )
    return processor


def _smaller_settings(images: Any) -> Iterator[dict[str, Any]]:
    """Ever smaller values of the setting by which this image processor limits its output."""
    size = {name: value for name, value in dict(getattr(images, "size", None) or {}).items() if value}
    counts = [name for name in ("max_soft_tokens", "max_patches", "max_tiles") if getattr(images, name, None)]
    for step in range(1, _STEPS_IN_A_HALVING * _HALVINGS):
        factor = 2 ** (-step / _STEPS_IN_A_HALVING)
        if counts:
            yield {counts[0]: max(1, round(getattr(images, counts[0]) * factor))}
        elif "longest_edge" in size:
            most = max(1, round(size["longest_edge"] * factor))
            # Qwen's processors take the two edges for counts of pixels, and their files have those under other names.
            counted = {"max_pixels": most, "min_pixels": min(size["shortest_edge"], most)} if len(size) > 1 else {}
            yield {"size": {name: min(value, most) for name, value in size.items()}, **counted}


def _apply(processor: Any, own: Any, settings: dict[str, Any]) -> None:
    processor.image_processor = type(own).from_dict(own.to_dict() | settings)


def _real_tokens(processor: Any, size: tuple[int, int]) -> int:
    from PIL import Image

    made = processor(text=[processor.image_token], images=[Image.new("RGB", size)], add_special_tokens=False)
    return len(made["input_ids"][0])


def _limit_images(processor: Any, limit: int, name: str) -> dict[str, Any]:
    """Sets and returns the largest settings under which an image has no more tokens than that."""
    own, least, tried = processor.image_processor, None, set()
    for settings in ({}, *_smaller_settings(own)):
        try:
            _apply(processor, own, settings)
            foretold = [foretold_image_tokens(processor, size) for size in _LARGE]
            counts = tuple(each[0] for each in foretold if each)
            if counts and (max(counts) > limit or counts in tried):
                least = min(max(counts), least or max(counts))
                continue
            tried.add(counts)
            # The foretold counts leave out the tokens around an image.
            worst = [_LARGE[counts.index(max(counts))]] if counts else _LARGE
            found = max(_real_tokens(processor, size) for size in worst)
        except ValueError:  # it takes only some values
            continue
        if found <= limit:
            return settings
        least = found
    raise Refusal(
        f"data.max_image_tokens={limit} cannot be met: the processor of {name} gives an image {least} tokens or more.",
        "Raise it, or unset it: ~data.max_image_tokens",
    )


def processor_files(folder: Path) -> tuple[bytes, ...]:
    """All that its settings are read from."""
    return tuple((folder / name).read_bytes() for name in FILES if (folder / name).is_file())


@lru_cache(maxsize=4)
def _loaded(
    folder: Path, files: tuple[bytes, ...], trusted: bool, limit: int | None, name: str
) -> tuple[Any, dict[str, Any]]:
    """A plan asks for it many times."""
    processor = stock_processor(folder, trusted)
    return processor, _limit_images(processor, limit, name) if limit else {}


def load_processor(spec: Spec) -> tuple[Any, dict[str, Any]]:
    """With the settings of its image processor that the recipe changes. It is shared, so it must not be changed."""
    model, folder = spec.model, processor_folder(spec.model)
    limit = spec.data.max_image_tokens if "image" in model.media else None
    return _loaded(folder, processor_files(folder), model.trust_remote_code, limit, model.name or "")


def copy_processor(source: Path, target: Path) -> None:
    for name in FILES:
        if (source / name).is_file():
            shutil.copyfile(source / name, target / name)


def write_processor(spec: Spec, target: Path) -> None:
    """The base's own files, with only those settings changed. So inference makes the tokens that training did."""
    copy_processor(processor_folder(spec.model), target)
    changes = load_processor(spec)[1] if spec.data.max_image_tokens else {}
    for file in (target / name for name in FILES[:2] if changes and (target / name).is_file()):
        saved = json.loads(file.read_bytes())
        (saved.get("image_processor", {}) if file.name == FILES[0] else saved).update(changes)
        file.write_text(json.dumps(saved, indent=2) + "\n", encoding="utf-8")
