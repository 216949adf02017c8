"""A recipe's text for use in another folder."""

import json
import re
from pathlib import Path

import yaml

from launcher.decoding import open_text
from launcher.spec import library
from launcher.spec.layers import beside, file_layer


def _moved(node: yaml.Node, key: str, source: Path) -> list[tuple[yaml.Node, str]]:
    """The values that name something beside the recipe, each with its full path."""
    if isinstance(node, yaml.MappingNode):
        return [each for name, value in node.value for each in _moved(value, f"{key}.{name.value}".lstrip("."), source)]
    if isinstance(node, yaml.SequenceNode):
        return [each for item in node.value for each in _moved(item, key, source)]
    if key == "defaults" and node.value != "_self_":
        path = library.find("recipe", node.value, source)
        return [] if library.available("recipe").get(node.value) == path else [(node, str(path))]
    full = beside(source, re.sub(r"^stages\.([^.]+\.(?=(task|data|eval|model)\.))?", "", key), node.value)
    return [] if full == node.value else [(node, full)]


def forked_text(source: Path) -> str:
    """Comments and layout are kept."""
    file_layer("recipe", source)  # refuses a broken one
    with open_text(source) as file:
        text = file.read()
    root = yaml.compose(text, Loader=yaml.BaseLoader)
    for node, value in reversed(_moved(root, "", source) if root else []):
        text = text[: node.start_mark.index] + json.dumps(value, ensure_ascii=False) + text[node.end_mark.index :]
    return text
