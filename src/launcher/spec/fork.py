"""A recipe's text for use in another folder."""

import json
import re
from pathlib import Path

from launcher.decoding import open_text
from launcher.spec import library
from launcher.spec.layers import file_layer


def forked_text(source: Path) -> str:
    """Comments are kept. Recipes that it builds on, and that lie beside it, are named by their paths."""
    parents = [name for name in file_layer("recipe", source).defaults if name != "_self_"]
    with open_text(source) as file:
        text = file.read()
    for name in parents:
        path = library.find("recipe", name, source)
        if library.available("recipe").get(name) != path:
            entry = rf"(?ms)(^defaults:.*?[\s\[,])[\"']?{re.escape(name)}[\"']?(?=[\s\],]|$)"
            text = re.sub(entry, lambda match, path=path: match[1] + json.dumps(str(path)), text, count=1)  # type: ignore[misc]
    return text
