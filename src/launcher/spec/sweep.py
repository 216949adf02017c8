"""Sweeps in Hydra's syntax, expanded into the overrides of each run."""

import re
from itertools import islice, product
from math import prod

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from launcher.errors import Refusal, first_line

MOST_RUNS = 256
_VALUE = re.compile(r"""(?:\[[^\]]*\]|\{[^}]*\}|"[^"]*"|'[^']*'|\\,|[^,])+""")


def _values(argument: str) -> list[str]:
    """Plain lists are split here, which keeps each value as typed; Hydra would turn 007 into 7."""
    text = argument.partition("=")[2]
    if not re.match(r"(range|choice|interval|sort|shuffle|glob|tag)\(.*\)$", text):
        return [value.replace("\\,", ",") for value in _VALUE.findall(text)] or [text]
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
        return list(islice(override.sweep_string_iterator(), MOST_RUNS + 1))
    except (HydraException, ValueError, AssertionError) as error:
        raise Refusal(
            f"{argument} is not a list of values: {first_line(error)}", "Use a,b,c or range(start,stop,step)."
        ) from None


def expand(arguments: list[str]) -> list[tuple[str, list[str]]]:
    """For each run: the overrides that set it apart, and all of its overrides."""
    choices = [
        [f"{each.partition('=')[0]}={value}" for value in _values(each)] if "=" in each else [each]
        for each in arguments
    ]
    if prod(map(len, choices)) > MOST_RUNS:
        raise Refusal(f"this sweep has more than {MOST_RUNS} runs.", "Split it.")
    if not all(choices):
        raise Refusal("a range in this sweep is empty.")
    return [
        (" ".join(one for one, all_ in zip(run, choices, strict=True) if len(all_) > 1), list(run))
        for run in product(*choices)
    ]
