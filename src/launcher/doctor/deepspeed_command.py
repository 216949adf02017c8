"""How the deepspeed command chooses GPUs, which is unlike the other launchers."""

import re
from collections.abc import Iterator

from launcher.doctor.finding import Finding, Setting, text
from launcher.doctor.jobs import Launch
from launcher.doctor.placeholders import unknowns

_BY_COUNT, _BY_NAME = ("num_gpus", "num_nodes"), ("include", "exclude")


def _is_given(launch: Launch, key: str) -> bool:
    """-1 is a count's default, and an option with an empty value is read as `true`."""
    return text(launch.flags, key, "-1") not in ("-1", "true")


def chooses_its_own_gpus(launch: Launch) -> bool:
    """It then unsets CUDA_VISIBLE_DEVICES."""
    has_nodes = _is_given(launch, "num_nodes") and text(launch.flags, "num_nodes") != "1"
    return launch.tool == "deepspeed" and (has_nodes or any(_is_given(launch, key) for key in ("num_gpus", *_BY_NAME)))


def included(launch: Launch) -> list[int] | None:
    """The number of GPUs on each node that `--include` names, where it lists them all."""
    hosts = [re.fullmatch(r"[\w.-]+:(\d+(?:,\d+)*)", each) for each in text(launch.flags, "include").split("@")]
    return [len(each[1].split(",")) for each in hosts if each] if all(hosts) else None


def check_deepspeed_command(launch: Launch) -> Iterator[Finding]:
    counted, named = ([key for key in keys if _is_given(launch, key)] for keys in (_BY_COUNT, _BY_NAME))
    if counted and named:
        message = f"deepspeed takes --{counted[0]} or --{named[0]}, and stops with a ValueError on both."
        yield launch.flags[counted[0]].error("settings-conflict", message, f"Remove --{counted[0]}.")
    visible = launch.variables.get("CUDA_VISIBLE_DEVICES")
    if not (visible and chooses_its_own_gpus(launch)) or unknowns(visible.text) or "exclude" in named:
        return
    count = text(launch.flags, "num_gpus")
    first_ones = ",".join(map(str, range(int(count)))) if re.fullmatch(r"\d\d?", count) else ""
    used = text(launch.flags, "include").partition(":")[2] or first_ones
    if used and not unknowns(used) and not {*used.split(",")} <= {*visible.text.split(",")}:
        message = f"With --{(named or counted)[0]}, deepspeed ignores CUDA_VISIBLE_DEVICES, and takes GPUs {used}."
        fix = f"Choose them with --include localhost:{visible.text} alone."
        yield Setting(launch.at.file, visible.line, visible.text).warning("visible-devices-ignored", message, fix)
