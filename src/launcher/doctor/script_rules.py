"""Faults in a shell or batch script as such."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from launcher.doctor.finding import Finding, Setting, text
from launcher.doctor.jobs import Job
from launcher.doctor.placeholders import unknowns
from launcher.doctor.shell import Word

_SLOW_NETWORK = {
    "NCCL_IB_DISABLE": "InfiniBand is turned off, so nodes exchange gradients over TCP, many times slower.",
    "NCCL_P2P_DISABLE": "Peer-to-peer is turned off, so GPUs in a node talk through host memory rather than NVLink.",
}
_STALE = re.compile(r"(LOCAL_)?RANK|ACCELERATE_(USE_\w+|MIXED_PRECISION)")


def _typography(job: Job) -> Iterator[Finding]:
    for line_number, line in enumerate(job.source.split("\n"), 1):
        code = line if line.startswith("#SBATCH") else re.sub(r"(^|\s)#.*", "", line)
        bare = re.sub(r"\"[^\"]*\"|'[^']*'", "", code)
        odd = sorted({*re.findall("[“”‘’\u00a0]", bare), *re.findall(r"(?<!\S)[–—](?=[a-zA-Z-])", code)})
        if odd and not re.match(r"\s*(echo|printf)\b", line):
            message = (
                f"Curly quotes or dashes ({' '.join(odd)}) are plain letters to the shell: "
                "they group no words and start no option."
            )
            yield job.at(line_number).error("typographic-characters", message, 'Retype them as " and --.')
        if re.search(r"\\[ \t]+$", code) and code == line:
            message = "A space follows the backslash, so the command ends here and the next line runs on its own."
            yield job.at(line_number).error("broken-continuation", message, "Remove the space.")


def _directives(job: Job) -> Iterator[Finding]:
    directives = job.reservation.directives
    # One in a here-document or a string is of another job, which this one writes.
    for setting in (each for each in job.reservation.ignored if each.line in job.script.comment_lines):
        message = "sbatch stops reading directives at the first command, so this one has no effect."
        yield setting.error("directive-ignored", message, "Move it up.")
    for name, setting in directives.items():
        folder = Path(text(directives, name)).parent
        if "$" in str(setting.value):
            message = f"#SBATCH expands no variables, so --{name.replace('_', '-')} is literally {setting.value}."
            fix = "Write the value out, use %j or %x, or pass it to sbatch."
            yield setting.error("variable-in-directive", message, fix)
        elif name in ("output", "error") and "%" not in str(folder) and not _exists(job.path.parent / folder):
            message = (
                f"If the folder {folder} does not exist where the job is submitted, Slurm before 23.02 "
                "ends it with no log. It does not exist here."
            )
            yield setting.warning("log-folder-missing", message, "Create it before sbatch.")


def _exists(folder: Path) -> bool:
    try:
        return folder.is_dir()
    except (OSError, ValueError):
        return False


def _is_named(name: str, job: Job) -> bool:
    """Other than by `$name`: let, mapfile, env and the like set variables in ways that are not followed."""
    code = re.sub(r"(?m)(^|\s)#(?!SBATCH).*", "", job.source)
    return bool(re.search(rf"(?<![\w${{-])(\w+ENV_)?{re.escape(name)}\b", code))


def _empty_variable(job: Job, name: str, key: str, use: Setting, has_a_caller: bool) -> Finding:
    # `X=$X` and the like only pass on what comes from outside.
    values = (word for each, word in job.script.assignments if each == name and not unknowns(word.text, "unset"))
    if value := next(values, None):
        message = (
            f"${name} is probably empty here. Line {value.line} sets it, but too late, only for one command's "
            "environment, or without exporting it to the shell that `bash -c` starts."
        )
        return use.warning("variable-never-set", message, f"Export {name} on a line of its own, further up.")
    may_be_set = has_a_caller or job.script.sources_files or _is_named(name, job)
    message = (
        f"${name} is never set in this script. Unless it comes from outside, --{key} gets no value, "
        "or takes the next word."
    )
    fix = f"Set {name} before this line."
    return use.finding("variable-never-set", "note" if may_be_set else "error", message, fix)


def _lost_options(job: Job) -> Iterator[Finding]:
    """The command above runs without them, often for hours, before the shell complains."""
    if job.script.syntax_errors or any(each.id == "broken-continuation" for each in _typography(job)):
        return
    commands = [command.words[0] for command in job.script.commands if command.words]
    assigned = [Word(name, word.line) for name, word in job.script.assignments]  # as `--a=b` is parsed
    lines = [line.lstrip() for line in job.source.split("\n")]
    for word in sorted((each for each in (*commands, *assigned) if re.match(r"--\w", each.text)), key=lambda w: w.line):
        # A command that was built up in a variable, or in quotes, has lost its own lines.
        option = word.text.partition("=")[0]
        places = [number for number, line in enumerate(lines, 1) if line.startswith(option)]
        if places:
            message = (
                f"The command ends before {option}, and runs without it and what follows: a backslash is missing, "
                "or a comment or a blank line comes between."
            )
            fix = "End each line above with a backslash, and move comments out of the command."
            line = min(places, key=lambda each: abs(each - word.line))
            yield job.at(line).error("broken-continuation", message, fix)
            return


def _unexported_devices(job: Job) -> Iterator[Finding]:
    """Slurm exports it already."""
    name = "CUDA_VISIBLE_DEVICES"
    word = next((word for each, word in job.script.assignments if each == name), None)
    is_used = re.search(rf"\$\{{?#?{name}", job.source) or any(name in each.variables for each in job.script.commands)
    if word and job.launches and not (is_used or job.reservation.directives):
        message = f"{name} is not exported, so unless the caller has exported it, the job sees every GPU."
        yield job.at(word.line).warning("visible-devices-ignored", message, "Put `export` before it.")


def _variables(job: Job) -> Iterator[Finding]:
    file, is_batch = str(job.path), bool(job.reservation.directives)
    tools = {each.tool for each in job.launches}
    for name, word in job.script.assignments:
        setting = Setting(file, word.line, word.text)
        if name in _SLOW_NETWORK and word.text == "1":
            message = _SLOW_NETWORK[name]
            fix = f"Remove {name}, unless that hardware is known to be broken."
            yield setting.warning("fast-network-off", message, fix)
        elif name in ("RANK", "LOCAL_RANK") and unknowns(word.text, "batch") and "python" in tools:
            message = f"{name} is set once, in the batch shell, so every task gets 0."
            yield setting.error("node-rank-expanded-early", message, "Set it inside the command that srun runs.")
        elif _STALE.fullmatch(name) and tools - {"python"}:
            message = (
                f"{name} is the launcher's to set. This value is overridden, "
                "or leaks into a run that did not ask for it."
            )
            yield setting.warning("stale-environment", message, "Remove it.")
    for launch in job.launches:
        # Upper-case names usually come from the caller, who may set others too.
        unset = [name for each in launch.flags.values() for name in unknowns(str(each.value), "unset")]
        has_a_caller = not is_batch and any(name == name.upper() for name in unset)
        for key, setting in launch.flags.items():
            for name in unknowns(str(setting.value), "unset"):
                yield _empty_variable(job, name, key, setting, has_a_caller)
            lacks_the_directive = is_batch and "gpus_per_node" not in job.reservation.directives
            if lacks_the_directive and "SLURM_GPUS_PER_NODE" in unknowns(str(setting.value)):
                message = "Slurm sets $SLURM_GPUS_PER_NODE only for --gpus-per-node, so here it is empty."
                yield setting.error("variable-never-set", message, "Use $SLURM_GPUS_ON_NODE inside the srun step.")


def _containers(job: Job) -> Iterator[Finding]:
    for command in job.script.commands:
        words = [word.text for word in command.words]
        starts_a_container = words[:1] in (["docker"], ["podman"]) and "run" in words[:3]
        if starts_a_container and not any(word.startswith(("--shm-size", "--ipc")) for word in words):
            message = "The container gets a /dev/shm of 64 MB, too small for NCCL and data loaders."
            fix = "Add --shm-size=8g or --ipc=host."
            yield job.at(command.words[0].line).warning("small-shared-memory", message, fix)


def _is_template(job: Job) -> bool:
    """The same unset name stands in a directive and in a command, so something is meant to fill it in beforehand."""
    in_directives = {
        name for each in job.reservation.directives.values() for name in re.findall(r"\$\{?(\w+)", str(each.value))
    }
    return any(
        in_directives & {*unknowns(word.text, "unset")} for command in job.script.commands for word in command.words
    )


def check_script(job: Job) -> Iterator[Finding]:
    doubtful = ("variable-in-directive", "variable-never-set") if _is_template(job) else ()
    for rule in (_typography, _lost_options, _directives, _variables, _unexported_devices, _containers):
        for each in rule(job):
            yield replace(each, severity="warning") if each.id in doubtful and each.severity == "error" else each
    for line in job.script.syntax_errors[:1]:
        message = "This could not be parsed as shell, so some checks were skipped."
        yield job.at(line).note("not-worked-out", message, "Check it with `bash -n`.")
    if not job.launches:
        message = "No accelerate, torchrun or deepspeed command was found in it."
        yield job.at(1).note("not-worked-out", message, "Add the script that has one.")
