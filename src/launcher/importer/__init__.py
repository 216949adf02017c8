"""Other tools' configs as recipes. `benchmarks.import_agreement` has each tool judge the result."""

from pathlib import Path
from typing import Any

import yaml

from launcher.decoding import open_text
from launcher.errors import Refusal, first_line
from launcher.importer import axolotl, llama_factory
from launcher.importer.translation import Translation
from launcher.spec.yaml_file import LARGEST_FILE, check_expansion


def _read(path: Path, text: str | None) -> Any:
    """As those tools read it, with YAML's own types."""
    if text is None:
        with open_text(path) as file:
            text = file.read(LARGEST_FILE + 1)
    if len(text) > LARGEST_FILE:
        raise Refusal(f"{path} is over {LARGEST_FILE // 1024} KiB, too large for a config.")
    try:
        if root := yaml.compose(text, Loader=yaml.BaseLoader):
            check_expansion(root, path)
        return yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        line = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise Refusal(
            f"{path}{line}: not valid YAML: {getattr(error, 'problem', None) or first_line(error)}."
        ) from None


def translate(path: Path, devices: int = 1, text: str | None = None) -> Translation:
    """`devices` is how many the config was run on, since those tools' batches are for each."""
    config = _read(path, text)
    for tool in (axolotl, llama_factory):
        if isinstance(config, dict) and config.get(tool.MODEL_KEY):
            translation = Translation(tool.NAME, path, config, devices)
            tool.translate(translation)
            translation.account_for_the_rest(tool.DERIVED, tool.HARMLESS, tool.ADVICE)
            return translation
    raise Refusal(
        f"{path} is neither an Axolotl config, which has {axolotl.MODEL_KEY}, "
        f"nor one of LLaMA-Factory, which has {llama_factory.MODEL_KEY}."
    )
