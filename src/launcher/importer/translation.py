"""A config on its way to a recipe. Each of its keys ends up carried over, derived or unsupported."""

import os
import re
import reprlib
import tempfile
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.errors import Refusal
from launcher.spec.compose import compose
from launcher.spec.dump import short_yaml
from launcher.spec.schema import Spec, set_dotted
from launcher.terminal import printable
from launcher.units import counted

_REPR = reprlib.Repr()
_REPR.maxstring, _REPR.maxlevel = 80, 3
_SECRET = re.compile(r"(^|_)(token|key|password)$")

# Why a key has no counterpart, and needs none.
LAYOUT = "The plan derives the layout, and the result does not depend on it"
MEMORY = "The plan derives what saves memory"
KERNELS = "The plan derives kernels and padding"
PRECISION = "The plan derives the precision from the cards"
FOLDERS = "Runs have their own folders, logs, caches and resuming"
FROM_MODEL = "They are found from the model"
REPORTING = "They only report on a run; see trackers, `launch eval` and `launch export --push`"
ANYWAY = "They ask for what launch does anyway"


class Translation:
    """A tool's module takes each key that it knows from `left`, and then sets, derives or lacks it."""

    def __init__(self, tool: str, path: Path, config: dict[Any, Any], devices: int) -> None:
        self.tool, self.path, self.devices = tool, path, devices
        self.left = {str(name): value for name, value in config.items() if value is not None}
        self.recipe: dict[str, Any] = {}
        self.carried: dict[str, list[str]] = {}
        """From each of our keys to theirs."""
        self.derived: dict[str, list[str]] = {}
        """From a reason to their keys."""
        self.unsupported: list[str] = []
        self.notes: list[str] = []
        self.has_media = False
        """Whether its rows have images or audio."""
        self.known: set[str] = set()
        """The keys that were looked for, whether or not the config has them."""
        self._taken: list[str] = []

    def beside(self, name: str) -> Path | None:
        """A path is relative to where the tool was run: here, or a folder above the config."""
        places = (start / name for start in (Path(), *self.path.absolute().parents))
        return next((place.absolute() for place in places if os.path.isfile(place) or os.path.isdir(place)), None)

    def take(self, name: str, default: Any = None, kind: type | tuple[type, ...] = object) -> Any:
        """The next `set`, `derive` or `lack` accounts for it."""
        self.known.add(name)
        if name not in self.left:
            return default
        self._taken.append(name)
        value = self.left.pop(name)
        try:
            value = kind(value) if kind in (int, float) and isinstance(value, str | int | float) else value
            value = bool(value) if kind is bool and value in (0, 1) else value
        except (ValueError, OverflowError):
            value = None
        if not isinstance(value, kind):
            raise Refusal(f"{self.path}: {name} has a value that {self.tool} would not take either.")
        return value

    def _account(self) -> list[str]:
        taken, self._taken = self._taken, []
        return taken

    def set(self, key: str, value: Any) -> None:
        self.carried.setdefault(key, []).extend(self._account())
        if value is not None:
            self.recipe[key] = value

    def carry(self, names: Mapping[str, str], kind: type = object) -> None:
        """From their keys to ours, where the values mean the same."""
        self.known.update(names)
        for theirs, ours in names.items():
            if theirs in self.left:
                self.set(ours, self.take(theirs, kind=kind))

    def derive(self, reason: str) -> None:
        self.derived.setdefault(reason, []).extend(self._account())

    def lack(self, what: str, value: Any, instead: str = "") -> None:
        """Something that may change the result, and is not carried over."""
        self._taken = [name for name in self._taken if name != what]
        shown = "…" if _SECRET.search(what) and not what.startswith("special") else _REPR.repr(value)
        told = f"{what}: {shown}" + (f". {instead}" if instead else "")
        self.unsupported += [] if told in self.unsupported else [told]

    def account_for_the_rest(
        self, derived: Mapping[str, str], harmless: Mapping[str, Any], advice: Mapping[str, str]
    ) -> None:
        """`derived` is from patterns of keys to reasons. `harmless` has values with which a key does what we do."""
        for name in list(self.left):
            value = self.take(name)
            if reason := next((why for keys, why in derived.items() if re.fullmatch(keys, name)), None):
                self.derive(reason)
            elif str(value).lower() in map(str.lower, map(str, harmless.get(name, (False, [], {}, "")))):
                self.derive(ANYWAY)
            else:
                self.lack(name, value, advice.get(name, ""))

    def _tree(self) -> dict[str, Any]:
        tree: dict[str, Any] = {}
        for key, value in self.recipe.items():
            set_dotted(tree, key, value)
        return tree

    def _comments(self) -> list[str]:
        lines = [f"From {self.tool}'s {self.path.name}, as run on {counted(self.devices, 'device')}.", *self.notes]
        if self.unsupported:
            lines += ["", "NOT SUPPORTED, so the result may differ:", *(f"  {each}" for each in self.unsupported)]
        carried = [f"{' + '.join(names)} -> {key}" for key, names in self.carried.items() if names]
        lines += ["", f"Carried over: {'; '.join(carried)}."]
        return lines + [f"{reason}: {', '.join(names)}." for reason, names in self.derived.items() if names]

    def spec(self) -> Spec:
        """As the printed recipe would be read."""
        with tempfile.TemporaryDirectory() as scratch:
            (file := Path(scratch, "recipe.yaml")).write_text(short_yaml(self._tree()), encoding="utf-8")
            try:
                return compose([f"recipe={file}"])
            except Refusal as refusal:
                problem = re.sub(rf"{re.escape(str(file))}(, line \d+)?:? ?", "", refusal.problem)
                raise Refusal(f"{self.path} gives no valid recipe: {problem}", *refusal.details) from None

    def text(self) -> str:
        """The recipe, which is checked, with the notes as comments."""
        self.spec()
        # Wrapping also turns any line break of the config's own into a space.
        wrapped = (
            textwrap.wrap(line, 118, subsequent_indent="    ", break_on_hyphens=False) or [""]
            for line in self._comments()
        )
        return "".join(f"# {printable(line)}".rstrip() + "\n" for lines in wrapped for line in lines) + short_yaml(
            self._tree()
        )
