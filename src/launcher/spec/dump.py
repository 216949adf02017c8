"""A Spec written back as a recipe, and the schema as a reference page."""

import yaml

from launcher.spec.keys import Key, all_keys
from launcher.spec.layers import escape
from launcher.spec.schema import RECIPE_FORMAT, Spec


class _Dumper(yaml.SafeDumper):
    """Quotes text that the recipe reader would take for a number, such as 1e-4."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if data[:1].isalpha() else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def recipe_text(spec: Spec) -> str:
    tree = escape(spec.model_dump(mode="json", exclude={"hardware", "output_dir"}))
    body = yaml.dump(
        {"format": RECIPE_FORMAT, **tree}, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10**6
    )
    return f"# The resolved recipe of a run. `launch recipe=THIS_FILE` trains it again.\n{body}"


def default_text(key: Key) -> str:
    if key.default in (None, (), {}):
        return ""
    if isinstance(key.default, tuple):
        return ",".join(map(str, key.default))
    return str(key.default).lower() if isinstance(key.default, bool) else str(key.default)


def key_reference() -> str:
    lines = ["# Keys", "", "Generated from the schema by `make docs`. [Recipes](recipes.md) explains how keys are set."]
    section = None
    for key in all_keys().values():
        if (group := key.name.rpartition(".")[0]) != section:
            section = group
            lines += [
                "",
                f"## {group or 'General'}",
                "",
                "| key | takes | default | meaning |",
                "| --- | --- | --- | --- |",
            ]
        default = default_text(key)
        lines.append(f"| `{key.name}` | {key.expects} | {default and f'`{default}`'} | {key.description} |")
    return "\n".join(lines) + "\n"
