"""Reading a set of files, working out which belong together, and judging them."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from launcher.decoding import open_text
from launcher.doctor.backend_rules import check_deepspeed, check_fsdp, check_precision
from launcher.doctor.configs import Config, is_launch_config, read_config
from launcher.doctor.finding import Finding, Place, Setting, Severity, is_on, text
from launcher.doctor.jobs import Job, Launch, read_job
from launcher.doctor.launch_rules import check_launch
from launcher.doctor.log_lines import Scan
from launcher.doctor.logs import check_logs
from launcher.doctor.pastes import pieces
from launcher.doctor.placeholders import readable
from launcher.doctor.programs import Program, check_program, read_program
from launcher.doctor.script_rules import check_script
from launcher.doctor.topology import topology
from launcher.doctor.trainer_rules import check_against_trainer, script_arguments
from launcher.doctor.trainer_scripts import check_evaluation, check_peft
from launcher.errors import Refusal, first_line
from launcher.spec.yaml_file import LARGEST_FILE

_SCRIPTS, _CONFIGS = (".sh", ".bash", ".sbatch", ".slurm", ".job"), (".yaml", ".yml", ".json")
RecipeCheck = Callable[[Config, int | None, Path | None], Iterable[Finding]]
"""From a recipe, its number of devices and its model's folder, where those are known."""
_UNSURE_IF_PASTED = (
    "variable-never-set",
    "typographic-characters",
    "broken-continuation",
    "quantized-without-adapters",
)
_SEVERITIES = ("error", "warning", "note")


@dataclass
class Files:
    """The given files, read and sorted by kind. One text may add to several of the lists."""

    configs: list[Config] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    programs: list[Program] = field(default_factory=list)
    logs: list[Path] = field(default_factory=list)
    pasted: set[Path] = field(default_factory=set)
    """Those of the logs that hold other files too."""

    def of_kind(self, kind: str) -> list[Config]:
        return [config for config in self.configs if config.kind == kind]

    def add(self, path: Path) -> None:
        suffix = path.suffix.lower()
        with path.open("rb") as file:
            start = file.read(4096).removeprefix(b"\xef\xbb\xbf")
        # A post may begin with a script and go on with its log.
        is_script = re.match(rb"#!.*sh\b|#SBATCH", start) and not any(Scan(path))
        if suffix not in (*_SCRIPTS, *_CONFIGS, ".py") and not is_script:
            self.logs.append(path)
            if path.stat().st_size <= LARGEST_FILE and suffix != ".gz":
                self._add_pasted(path)
            return
        if path.stat().st_size > LARGEST_FILE:
            raise Refusal(f"{path} is over {LARGEST_FILE // 1024} KiB, too large for a launch file.")
        with open_text(path) as file:
            self._add_source(path, suffix, file.read())

    def _add_pasted(self, path: Path) -> None:
        for suffix, source in pieces(path.read_text(encoding="utf-8", errors="replace")):
            with suppress(Refusal):  # then it was not what it looked like
                self._add_source(path, suffix, source)
                self.pasted.add(path)

    def _add_source(self, path: Path, suffix: str, source: str) -> None:
        if suffix == ".py":
            self.programs.append(read_program(path, source))
        elif suffix in _CONFIGS:
            self.configs.append(read_config(path, source, suffix == ".json"))
        else:
            self.jobs.append(read_job(path, source))

    def named(self, kind: str, reference: Setting | None) -> Config | None:
        """The file that a setting names: by its path from there, or else by its name."""
        if reference is None:
            return None
        wanted = os.path.normpath(Path(reference.file).parent.absolute() / str(reference.value))
        exact = [config for config in self.of_kind(kind) if os.path.normpath(config.path.absolute()) == wanted]
        alike = [config for config in self.of_kind(kind) if config.path.name == Path(wanted).name]
        beside = [config for config in self.of_kind(kind) if str(config.path) == reference.file]  # in one pasted text
        if exact or alike:
            return (exact or alike)[0]
        return beside[0] if len(beside) == 1 else None

    def program(self, launch: Launch) -> Program | None:
        """The script that it names. An accelerate file by itself names none, and goes with the only one."""
        if not launch.is_command and len(self.programs) == 1:
            return self.programs[0]
        return next((each for each in self.programs if each.path.name == Path(launch.program).name), None)


def _launches(files: Files) -> Iterator[Launch | Finding]:
    """Each command with the files that it reads, and each accelerate file that no command does."""
    launches = [launch for job in files.jobs for launch in job.launches]
    for launch in (each for each in launches if each.tool == "accelerate"):
        reference, given = launch.flags.get("config_file"), files.of_kind("accelerate")
        launch.accelerate = files.named("accelerate", reference)
        may_be_any = reference is None or "$" in readable(str(reference.value))  # the default file, or a variable
        if launch.accelerate is None and len(given) == 1 and may_be_any:
            launch.accelerate = given[0]
        elif launch.accelerate is None and reference:
            yield _not_given(reference)
    for config in files.of_kind("accelerate"):
        if not any(launch.accelerate is config for launch in launches):
            at = Setting(str(config.path), 1, "accelerate")
            launches.append(Launch("accelerate", at, {}, is_command=False, accelerate=config))
    for launch in launches:
        flags, program = launch.program_flags, files.program(launch)
        reference = (
            launch.settings.get("deepspeed_config_file") or flags.get("deepspeed_config") or flags.get("deepspeed")
        )
        mentioned = [config for config in files.of_kind("deepspeed") if program and _mentions(program, config)]
        only = files.of_kind("deepspeed") if launch.tool == "deepspeed" and not reference and not program else []
        launch.deepspeed = files.named("deepspeed", reference) or next(iter(mentioned or only), None)
        if reference and launch.deepspeed is None and text({"": reference}, "") not in ("", "true"):
            yield _not_given(reference)
        yield launch


def _mentions(program: Program, config: Config) -> bool:
    return config.path.name in program.source or (config.path == program.path and "deepspeed" in program.source)


def _not_given(reference: Setting) -> Finding:
    message = f"{readable(str(reference.value))} is not among the files, so what depends on it was not checked."
    return reference.note("not-worked-out", message, "Add it.")


def _judge(files: Files, check_recipe: RecipeCheck) -> Iterator[Finding]:
    models, launches = files.of_kind("model"), []
    for job in files.jobs:
        yield from check_script(job)
    for launch in list(_launches(files)):
        if isinstance(launch, Finding):
            yield launch
            continue
        shape, program = topology(launch), files.program(launch)
        yield from check_evaluation(launch.program_flags)
        yield from check_precision(launch.deepspeed, launch, models)
        yield from check_launch(launch, shape)
        if launch.is_partly_known:
            yield from check_against_trainer(launch.deepspeed, launch, program) if launch.deepspeed else ()
            continue
        launches.append(launch)
        meant = text(launch.settings, "distributed_type").upper()
        if "DEEPSPEED" in (shape.backend, meant) or launch.deepspeed:
            yield from check_deepspeed(launch.deepspeed, launch, shape.world_size, program)
        if "FSDP" in (shape.backend, meant):
            yield from check_fsdp(launch, shape, models)
        if program:
            uses_fp16 = text(launch.settings, "mixed_precision") == "fp16" or is_on(launch.program_flags, "fp16")
            yield from check_program(program, shape, uses_fp16)
    devices = topology(launches[0]).world_size if len(launches) == 1 else None
    for config in files.of_kind("deepspeed"):
        if any(launch.deepspeed is config for launch in launches):
            continue
        program = next((each for each in files.programs if _mentions(each, config)), None)
        yield from check_deepspeed(config, None, devices, program)
        yield from check_precision(config, None, models)
        if launches and not program:
            message = (
                "None of the other files names this one, so unless the script does, "
                "it is never read and its settings have no effect."
            )
            fix = "Name it as deepspeed_config_file, or pass it with --deepspeed."
            yield Place(str(config.path), 1).warning("config-never-read", message, fix)
    for program in (each for each in files.programs if not any(files.program(launch) is each for launch in launches)):
        yield from check_program(program, None, False)
    for program in files.programs:
        yield from check_peft(program)
        yield from check_evaluation(script_arguments(program))
    for config in files.of_kind("recipe"):
        is_whole = len(models) == 1 and models[0].path.name == "config.json"
        yield from check_recipe(config, devices, models[0].path.parent.absolute() if is_whole else None)
    for config in files.of_kind("other"):
        message = "This is not a config of accelerate, DeepSpeed, Axolotl, LLaMA-Factory or a model."
        yield Place(str(config.path), 1).note("not-worked-out", message, "Leave it out.")


def _expand(paths: list[Path]) -> Iterator[Path]:
    """A folder stands for its launch files and logs, and for model configs one level down."""
    for path in paths:
        if path.is_dir():
            known = [
                each
                for each in sorted(path.iterdir())
                if each.suffix.lower() in (*_SCRIPTS, *_CONFIGS, ".py", ".log", ".out", ".err")
            ]
            if not (found := [each for each in (*known, *sorted(path.glob("*/config.json"))) if each.is_file()]):
                raise Refusal(f"{path} holds no launch files or logs.")
            yield from found
        elif path.is_file():
            yield path
        else:
            raise Refusal(f"there is no file {path}.")


def _would_stop_a_launch(path: Path, error: Exception) -> bool:
    """Other YAML and JSON files are not ours to judge, and other readers let a repeated key pass."""
    if isinstance(error, OSError):
        return True
    if path.stat().st_size > LARGEST_FILE or "is already set" in str(error):
        return False
    return path.suffix.lower() not in _CONFIGS or is_launch_config(path.read_text(encoding="utf-8", errors="replace"))


def _unreadable(path: Path, error: Exception) -> Finding:
    severity: Severity = "error" if _would_stop_a_launch(path, error) else "warning"
    message, fix = first_line(error), "Mend it; it was left out of the other checks."
    line = re.search(r", line (\d+):", message)
    return Place(str(path), int(line[1]) if line else 1).finding("unreadable", severity, message, fix)


def examine(paths: list[Path], check_recipe: RecipeCheck) -> list[Finding]:
    """The findings on these files and folders, the gravest first. `check_recipe` plans another tool's recipe."""
    files, findings = Files(), []
    for path in list(dict.fromkeys(_expand(paths))):
        try:
            files.add(path)
        except (Refusal, OSError, ValueError, RecursionError) as error:
            findings.append(_unreadable(path, error))
    for finding in _judge(files, check_recipe):
        # People cut down what they paste, and forums curl its quotes.
        is_unsure = finding.id in _UNSURE_IF_PASTED and Path(finding.file or "") in files.pasted
        findings.append(replace(finding, severity="warning") if is_unsure and finding.severity == "error" else finding)
    findings += check_logs(files.logs, files.pasted)
    return sorted(
        dict.fromkeys(findings), key=lambda each: (_SEVERITIES.index(each.severity), each.file or "", each.line or 0)
    )
