"""Recipe, hardware and overrides, merged by Hydra's rules into one validated Spec."""

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from hydra.core.utils import setup_globals
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.errors import Refusal, first_line
from launcher.limits import OverLimit, limited
from launcher.spec import library
from launcher.spec.complete import complete
from launcher.spec.keys import all_keys, find_key
from launcher.spec.layers import COMMAND_LINE, Layer, Override, Pending, command_line_layer, escape, file_layer, key_of
from launcher.spec.schema import Hardware, Spec, set_dotted
from launcher.spec.stages import Stages, after, split_arguments, stage_layers
from launcher.spec.task_keys import default_method
from launcher.spec.yaml_file import MOST_CHARACTERS


def compose(arguments: Sequence[Override], base: Spec | None = None) -> Spec:
    """The Spec for `KEY=VALUE` arguments. With `base`, they change that one, as on resuming."""
    common, own, chosen = split_arguments(arguments)
    layers = _stages_of(common, [*own, *filter(None, [chosen])])
    if layers and not chosen:
        raise Refusal(f"this takes one run, and the recipe has the stages {', '.join(layers)}.", "Add stage=NAME.")
    spec, given = _merge([*common, *own.get(chosen or "", ())], base, layers.get(chosen or ""))
    return complete(spec, base, given)


def compose_stages(arguments: Sequence[Override]) -> Stages:
    """Empty where they ask for one run."""
    common, own, chosen = split_arguments(arguments)
    stages, previous = Stages(), None
    for number, (name, layer) in enumerate({} if chosen else _stages_of(common, own).items(), 1):
        spec, given = _merge([*common, *own.get(name, ())], None, layer)
        own_keys = {*layer.origins, *map(key_of, own.get(name, ()))}
        try:
            spec = complete(after(spec, previous, own_keys) if previous else spec, None, given, stages)
        except Refusal as refusal:
            for_one = "A key for one stage goes under it, or on the command line as stages.NAME.KEY=VALUE."
            raise Refusal(f"in the stage {name}, {refusal.problem}", *refusal.details, for_one) from None
        stages[f"{number}-{name}"], previous = spec, name
    return stages


def compose_hardware(arguments: Sequence[str]) -> Hardware:
    return _merge(arguments, None)[0].hardware


def _stages_of(arguments: Sequence[Override], named: Iterable[str]) -> dict[str, Layer]:
    """`named` are those that the command line speaks of."""
    stack, recipes = _Stack(), [each for each in arguments if key_of(each) == "recipe"]
    if recipe := command_line_layer(recipes)[1].get("recipe"):
        stack.read("recipe", library.find("recipe", recipe))
    if unknown := [name for name in named if name not in stack.stages]:
        raise Refusal(f"there is no stage {unknown[0]}.", f"The recipe has {', '.join(stack.stages) or 'no stages'}.")
    return stack.stages


def _merge(arguments: Sequence[Override], base: Spec | None, stage: Layer | None = None) -> tuple[Spec, set[str]]:
    """With the keys that anything sets."""
    overrides, files = command_line_layer(arguments, same_data=base is not None)
    stack = _Stack()
    start = base or Spec()
    if "hardware" in files:
        start = start.replace({"hardware": {}})
    stack.layers.append(stack.noted(Layer(start.model_dump())))
    if "recipe" in files:
        stack.layers += stack.read("recipe", library.find("recipe", files["recipe"]))
    stack.layers += [stack.noted(stage)] if stage else []
    recipes_method, from_recipe = stack.method, stack.lr_origin
    if "hardware" in files or base is None:
        stack.layers += stack.read("hardware", library.find("hardware", files.get("hardware", "auto")))
    for group, name in files.items():
        if group not in ("recipe", "hardware"):
            stack.layers += stack.read(group, library.find(group, name))
    stack.given -= set(overrides.removed)
    stack.layers.append(stack.noted(overrides))
    spec = stack.compose(overrides)
    if "method" not in stack.given and (base is None or "method" in overrides.removed):
        spec = spec.replace({"method": default_method(spec)})
    if recipes_method and from_recipe and from_recipe == stack.lr_origin:
        spec = _with_lr_for_method(spec, recipes_method, scales_floor="train.min_lr" not in overrides.origins)
    return spec, stack.given


def _with_lr_for_method(spec: Spec, chosen_for: str, scales_floor: bool) -> Spec:
    """A recipe's learning rate is for its own method. An adapter's would wreck a model that is tuned in full."""
    default_for, train = spec.chosen_objective.default_learning_rate, spec.train
    factor = default_for(spec.method) / default_for(chosen_for)
    if factor == 1 or not train.lr:
        return spec
    lr, floor = (float(f"{each * factor:.6g}") for each in (train.lr, train.min_lr))
    print(
        f"The recipe's train.lr={train.lr:g} is for method={chosen_for}, so method={spec.method} gets {lr:g}. "
        "Set train.lr to choose another.",
        file=sys.stderr,
    )
    return spec.replace({"train.lr": lr, "train.min_lr": floor if scales_floor else train.min_lr})


def label(arguments: Sequence[Override]) -> str:
    """A short name for the run: its recipe's."""
    recipe = command_line_layer(split_arguments(arguments)[0])[1].get("recipe")
    return Path(recipe).stem if recipe else "run"


def _remove_open_values(composed: Any, name: str, overrides: Layer) -> None:
    """For `~task.args` or `~task.args.NAME`. Merging can only add to a mapping."""
    if (key := find_key(name, COMMAND_LINE)).is_open:
        parent = key.name if name == key.name else name.rpartition(".")[0]
        if OmegaConf.is_dict(mapping := OmegaConf.select(composed, parent)):
            for inner in list(mapping):
                dotted = f"{parent}.{inner}"
                is_set_anew = any(f"{each}.".startswith(f"{dotted}.") for each in overrides.values)
                if name in (key.name, dotted) and not is_set_anew:
                    del mapping[inner]


class _Stack:
    """Checked layers in the order in which they are merged, and where some of their values came from."""

    def __init__(self) -> None:
        self.layers: list[dict[str, Any]] = []
        self.pending: dict[str, str] = {}
        """The origin of each value that has an interpolation."""
        self.given: set[str] = set()
        self.method: str | None = None
        self.lr_origin: str | None = None
        """Where `train.lr` was last set."""
        self.stages: dict[str, Layer] = {}

    def noted(self, layer: Layer) -> dict[str, Any]:
        """Notes what the layer sets, and returns it as a tree."""
        tree: dict[str, Any] = {}
        self.given.update(layer.origins)
        self.lr_origin = layer.origins.get("train.lr", self.lr_origin)
        if isinstance(method := layer.values.get("method"), str) and "method" in layer.origins:
            self.method = method
        for name, value in layer.values.items():
            if isinstance(value, Pending):
                self.pending[name] = layer.origins[name]
            set_dotted(tree, name, value.raw if isinstance(value, Pending) else escape(value))
        return tree

    def read(self, kind: str, path: Path, children: tuple[Path, ...] = ()) -> list[dict[str, Any]]:
        """A file and those of its `defaults:`, in Hydra's order. The file comes last, unless `_self_` places it."""
        if path in children:
            raise Refusal(f"{path} includes itself through `defaults:`.", " -> ".join(map(str, (*children, path))))
        layer, own_place = file_layer(kind, path), 0
        trees: list[dict[str, Any]] = []
        for group, name in dict.fromkeys([*layer.defaults, (kind, "_self_")]):
            if name == "_self_":
                own_place = len(trees)
            else:
                trees += self.read(group, library.find(group, name, path, group == kind), (*children, path))
        trees.insert(own_place, self.noted(layer))
        self.stages = stage_layers(path, layer.stages) if layer.stages else self.stages
        return trees

    def compose(self, overrides: Layer) -> Spec:
        if not OmegaConf.has_resolver("now"):
            setup_globals()  # Hydra's resolvers, such as ${now:%Y}
        try:
            composed = OmegaConf.merge(*self.layers)
            for name in overrides.removed:
                self.pending.pop(name, None)
                _remove_open_values(composed, name, overrides)
            with limited():
                tree: Any = OmegaConf.to_container(composed, resolve=True)
                if len(json.dumps(tree, ensure_ascii=False)) > MOST_CHARACTERS:
                    raise OverLimit(f"more than {MOST_CHARACTERS:,} characters")
        except OverLimit as error:
            raise Refusal(f"the settings take {error} to expand.", "Look for ${…} that multiply each other.") from None
        except OmegaConfBaseException as error:
            raise self._bad_interpolation(error) from None
        for key in all_keys().values():
            value = tree
            for part in key.name.split("."):
                value = value[part]
            if key.name in self.pending:
                value = key.read(value if isinstance(value, list | None) else str(value), self.pending[key.name])
            set_dotted(tree, key.name, value)
        return Spec.model_validate_json(json.dumps(tree))

    def _bad_interpolation(self, error: Exception) -> Refusal:
        where = self.pending.get(str(getattr(error, "full_key", "")), "the recipe")
        return Refusal(f"{where}: {first_line(error)}", "For the plain characters ${, write \\${.")
