"""A worker as a process: its lock, log, signals and last word."""

import faulthandler
import importlib
import os
import signal
import subprocess
import sys
import time
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn, TextIO

from launcher.errors import Refusal, RunError, file_refusal
from launcher.noise import quiet_libraries
from launcher.plan.schema import Plan
from launcher.redact import redact
from launcher.render.accelerate import check_accelerate_yaml
from launcher.run.folder import RunFolder
from launcher.run.lifetime import PATH_BYTES, STANDBY, SUPERVISOR, WATCHED, die_with_parent, stop_signals
from launcher.run.resume import refuse_to_overwrite
from launcher.terminal import Unblocking, printable
from launcher.train.watchdog import Watchdog


def main(arguments: list[str]) -> NoReturn:
    rank = int(os.environ.get("RANK", 0))
    if arguments == [STANDBY]:
        arguments = sys.argv[1:] = [_stand_by()]
    with ExitStack() as stack:
        try:
            if len(arguments) != 1:
                raise Refusal("usage: python -m launcher.train RUN", "Start it with `bash RUN/torchrun.sh`.")
            folder = RunFolder.existing(arguments[0])
            plan = folder.plan()
            _check_process_count(plan)
            check_accelerate_yaml(plan, folder.path)
            refuse_to_overwrite(folder)
            if rank == 0:
                _claim(folder, plan, stack)
            console = Unblocking(_redirect_output(folder.log(rank)))
        except (Refusal, OSError) as error:
            refusal = file_refusal(error) if isinstance(error, OSError) else error
            print(printable(f"Cannot train: {refusal}"), file=sys.stderr)
            sys.exit(2)
        code = _run(folder, plan, rank, console)
        console.close()
    # A clean interpreter exit would wait on collectives that a failed peer never joins.
    os._exit(code)


def _stand_by() -> str:
    """Returns the run folder. An import that fails here fails again in its turn, and is reported then."""
    quiet_libraries()
    with suppress(Exception):
        for name in ("launcher.train.worker", "launcher.tasks.causal_lm.task", "launcher.tasks.causal_lm.build"):
            importlib.import_module(name)
    if not (told := os.read(0, PATH_BYTES)):  # the launcher has gone
        os._exit(0)
    return os.fsdecode(told.rstrip(b"\0"))


def _check_process_count(plan: Plan) -> None:
    started = int(os.environ.get("WORLD_SIZE", 1))
    if started != plan.world_size:
        raise Refusal(
            f"{started} processes were started, and the plan is for {plan.world_size}.",
            "Start the run with its own torchrun.sh or accelerate.yaml, "
            "or plan again with `launch resume RUN hardware=…`.",
        )


def _claim(folder: RunFolder, plan: Plan, stack: ExitStack) -> None:
    supervised = SUPERVISOR in os.environ
    stack.enter_context(folder.claim("workers") if supervised else folder.claim("launcher", "workers"))
    if not supervised:
        folder.begin_attempt()


def _redirect_output(log: Path) -> TextIO:
    """Send everything, native libraries' output too, to the log. Returns the original stream."""
    console = os.fdopen(os.dup(1), "w", buffering=1, errors="replace")
    log.parent.mkdir(exist_ok=True)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    for writer in (sys.stdout, sys.stderr):
        writer.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    faulthandler.enable()
    print(f"=== {time.strftime('%Y-%m-%d %H:%M:%S')} process {os.getpid()}")
    return console


def _root_error(error: BaseException) -> BaseException:
    """torch.distributed.checkpoint wraps each rank's error in one of its own."""
    for inner, _ in getattr(error, "failures", {}).values():
        return inner if isinstance(inner, BaseException) else error
    return error


def _run(folder: RunFolder, plan: Plan, rank: int, console: Unblocking) -> int:
    for name, value in plan.environment.items():
        os.environ.setdefault(name, value)
    with suppress(OSError):
        os.chdir(plan.working_dir)
    quiet_libraries()
    watchdog = Watchdog(folder, plan, rank)
    if SUPERVISOR in os.environ:
        watchdog.record_start()
    if plan.world_size == 1 and WATCHED not in os.environ:
        command = [sys.executable, "-m", "launcher.run.sentinel", str(folder.path), str(os.getpid())]
        subprocess.Popen(command, start_new_session=True, preexec_fn=die_with_parent)
    try:
        from launcher.train.worker import join, train

        group = join(plan, watchdog)
        for each in stop_signals():
            signal.signal(each, lambda *_: watchdog.stop_requested.set())
        train(folder, plan, group, watchdog, console.say)
    except BaseException as caught:
        error, stack = _root_error(caught), traceback.format_exc()
        on_purpose = isinstance(error, Refusal)
        told = str(error) if on_purpose else f"{type(error).__name__}: {str(error).strip()}"
        watchdog.record_end("refused" if on_purpose else "error", told, stack)
        with suppress(OSError):
            print(redact(stack), file=sys.stderr)
        if SUPERVISOR not in os.environ:
            console.say(redact(f"Rank {rank} failed: {told}\n  Log: {folder.log(rank)}"))
        return 2 if on_purpose and not isinstance(error, RunError) else 1
    watchdog.record_end("done")
    return 0
