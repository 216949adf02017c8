"""A script's Slurm reservation, and the launcher commands in it."""

import re
import shlex
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Literal

from launcher.doctor.configs import Config
from launcher.doctor.finding import Place, Setting, Settings, number, text
from launcher.doctor.options import OF_LAUNCHERS, OF_SLURM, all_options, leading_options
from launcher.doctor.placeholders import is_placeholder, unknowns
from launcher.doctor.shell import Command, Script, Word, read_script

Tool = Literal["accelerate", "torchrun", "deepspeed", "python"]

_START_NOTHING = ("echo", "printf", "pip", "pip3", "uv", "conda", "which", "pkill", "module")
_TYPOGRAPHY = str.maketrans({"“": '"', "”": '"', "‘": "'", "’": "'", "–": "--", "—": "--", "\u00a0": " "})


@dataclass
class Reservation:
    """What a script's #SBATCH lines ask Slurm for. It is empty for a plain shell script."""

    directives: Settings = field(default_factory=dict)
    ignored: list[Setting] = field(default_factory=list)
    """Directives below the first command."""

    @property
    def nodes(self) -> int | None:
        return number(self.directives, "nodes")

    def _count(self, key: str) -> int | None:
        """The number at the end of a request such as `gpu:a100:4`. In --gres, `gpu` alone means one."""
        requests = text(self.directives, key).split(",")
        if key == "gres":
            requests = [each for each in requests if each.startswith("gpu")]
        if not requests:
            return None
        last = requests[0].rpartition(":")[2]
        if last.isdecimal() and len(last) < 9:
            return int(last)
        return 1 if key == "gres" else None

    def tasks_per_node(self, srun: Settings) -> int | None:
        """srun's own options win over the directives."""
        for options in (srun, self.directives):
            nodes = number(options, "nodes") or self.nodes or 1
            stated = number(options, "ntasks_per_node") or number(options, "tasks_per_node")
            count = stated or (number(options, "ntasks") or 0) // nodes
            if count:
                return count
            if {"ntasks", "ntasks_per_node"} & options.keys():
                return None
        return 1

    @property
    def gpus_per_node(self) -> int | None:
        per_task = (self._count("gpus_per_task") or 0) * (self.tasks_per_node({}) or 0)
        return (
            self._count("gres")
            or self._count("gpus_per_node")
            or per_task
            or (self._count("gpus") or 0) // (self.nodes or 1)
            or None
        )

    def variables(self) -> dict[str, str]:
        known = {
            **dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), self.nodes),
            "SLURM_GPUS_ON_NODE": self.gpus_per_node,
            "SLURM_GPUS_PER_NODE": number(self.directives, "gpus_per_node"),
            "SLURM_NTASKS": number(self.directives, "ntasks")
            or (self.nodes or 0) * (number(self.directives, "ntasks_per_node") or 0),
        }
        return {name: str(value) for name, value in known.items() if value}


def read_reservation(source: str, file: str) -> Reservation:
    reservation, commands_began = Reservation(), False
    for line_number, line in enumerate(source.splitlines(), 1):
        if not line.startswith("#SBATCH"):
            commands_began |= bool(line.strip()) and not line.lstrip().startswith("#")
        elif commands_began:
            reservation.ignored.append(Setting(file, line_number, line))
        else:
            try:
                words = shlex.split(line[7:], comments=True)
            except ValueError:
                words = line[7:].split()
            reservation.directives |= leading_options([Word(word, line_number) for word in words], file, OF_SLURM)[0]
    return reservation


@dataclass
class Launch:
    """One start of training, with everything that is known about it."""

    tool: Tool
    at: Setting
    flags: Settings
    is_command: bool = True
    """False for an accelerate file that no script was seen to use."""
    program: str = ""
    program_flags: Settings = field(default_factory=dict)
    variables: dict[str, Word] = field(default_factory=dict)
    srun: Settings | None = None
    started_remotely: bool = False
    reservation: Reservation = field(default_factory=Reservation)
    accelerate: Config | None = None
    deepspeed: Config | None = None
    is_alone: bool = True
    """False where its script starts other work on the GPUs too."""

    @property
    def has_unread_options(self) -> bool:
        """A variable in the script's place, whose value is not known, may hold more of the launcher's options."""
        return self.tool != "python" and is_placeholder(self.program)

    @property
    def is_partly_known(self) -> bool:
        lacks_its_file = self.tool == "accelerate" and self.accelerate is None and "config_file" in self.flags
        return lacks_its_file or self.has_unread_options

    @property
    def settings(self) -> Settings:
        """The accelerate file's, with its sections flattened as accelerate does, under the command line's."""
        from_file = self.accelerate.settings if self.accelerate else {}
        return {key.rpartition(".")[2]: value for key, value in from_file.items()} | self.flags

    def first(self, keys: tuple[str, ...]) -> Setting | None:
        """Of a setting that each launcher has its own name for."""
        return next((self.settings[key] for key in keys if text(self.settings, key)), None)


def _find_tool(names: list[str]) -> tuple[Tool, int] | None:
    """The launcher in a command, and where its options begin. Wrappers such as `env` or a container may come first."""
    if names[0] in _START_NOTHING and "run" not in names[:2]:
        return None
    for at, (name, following) in enumerate(pairwise([*names, ""])):
        if (name, following) == ("accelerate", "launch"):
            return "accelerate", at + 2
        if name in ("accelerate-launch", "accelerate.commands.launch"):
            return "accelerate", at + 1
        if name in ("torchrun", "torch.distributed.run", "torch.distributed.launch"):
            return "torchrun", at + 1
        if name == "deepspeed" and (at == 0 or not names[at - 1].startswith("-")):  # not an option's value
            return "deepspeed", at + 1
    python = next((at for at, name in enumerate(names) if re.fullmatch(r"python[\d.]*", name)), None)
    if python is not None and any(name.endswith(".py") for name in names[python:]):
        return "python", python + 1
    return None


def _starts_a_program(flags: Settings, rest: list[Word]) -> bool:
    """`deepspeed` is also the name of a package, and often of an environment or a folder."""
    return bool(rest and (rest[0].text.endswith(".py") or unknowns(rest[0].text) or {"module", "no_python"} & {*flags}))


def _set_among_the_others(launches: list[Launch], script: Script) -> None:
    devices = {word.text for each in script.commands if (word := each.variables.get("CUDA_VISIBLE_DEVICES"))}
    launchers = [each for each in launches if each.tool != "python"]
    for launch in launches:
        own = launch.variables.get("CUDA_VISIBLE_DEVICES")
        launch.is_alone = all(each is launch for each in launchers) and devices <= ({own.text} if own else set())


def _launch(command: Command, file: str, reservation: Reservation) -> Launch | None:
    names = [word.text.rpartition("/")[2] if not word.text.startswith("-") else word.text for word in command.words]
    found = _find_tool(names) if names else None
    if found is None:
        return None
    tool, start = found
    flags, rest = leading_options(command.words[start:], file, OF_LAUNCHERS)
    if tool == "deepspeed" and not _starts_a_program(flags, rest):
        return None
    return Launch(
        tool,
        Setting(file, command.words[start - 1].line, tool),
        flags,
        program=rest[0].text if rest else "",
        program_flags=all_options(rest[1:], file),
        variables=command.variables,
        srun=None if command.srun is None else leading_options(command.srun, file, OF_SLURM)[0],
        started_remotely=bool({"ssh", "mpirun", "mpiexec", "pdsh"} & {*names[:start]}),
        reservation=reservation,
    )


@dataclass
class Job:
    """A shell or batch script, with its reservation and the launches in it."""

    path: Path
    source: str
    reservation: Reservation
    script: Script
    launches: list[Launch]

    def at(self, line: int) -> Place:
        return Place(str(self.path), line)


def read_job(path: Path, source: str) -> Job:
    """A word processor's quotes and dashes are read as what was meant, so that the faults behind them show too."""
    lines = [
        line if re.match(r"\s*(echo|printf)\b", line) else line.translate(_TYPOGRAPHY) for line in source.split("\n")
    ]
    meant = "\n".join(lines)
    reservation = read_reservation(meant, str(path))
    script = read_script(meant, reservation.variables())
    launches, uses_srun = [], any(each.srun is not None for each in script.commands)
    for command in script.commands:
        if launch := _launch(command, str(path), reservation):
            launch.started_remotely |= command.is_in_function and uses_srun  # as in `srun bash -c train`
            launches.append(launch)
    _set_among_the_others(launches, script)
    return Job(path, source, reservation, script, launches)
