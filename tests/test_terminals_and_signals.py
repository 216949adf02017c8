"""The terminal closes, the pipe breaks, the job is suspended. None of it costs a step."""

import os
import pty
import signal
import subprocess
import termios
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from support.commands import LAUNCH, TIMEOUT, call, execute, launch, metrics, read_json, start, wait_until, write_only

pytestmark = pytest.mark.slow


class Terminal:
    """A real pty, with a shell command as the session that it controls."""

    def __init__(self, script, *arguments):
        self.ours, self.theirs = pty.openpty()
        os.set_blocking(self.ours, False)
        environment = {name: value for name, value in os.environ.items() if name != "CI"} | {"TERM": "xterm"}
        self.process = subprocess.Popen(
            ["bash", "-c", script, "-", *map(str, arguments)],
            env=environment,
            pass_fds=[self.theirs],
            preexec_fn=lambda: os.login_tty(self.theirs),
        )

    def until(self, condition):
        def reading():
            with suppress(OSError):
                os.read(self.ours, 2**16)
            return condition()

        wait_until(reading)

    def close(self):
        os.close(self.theirs)
        os.close(self.ours)


def state(run="run"):
    return read_json(f"{run}/status.json")["state"]


def assert_stopped_after(step):
    wait_until(lambda: state() not in ("starting", "running"))
    assert (state(), metrics("run")[-1]["step"]) == ("stopped", step)
    assert Path(f"run/checkpoints/step-{step}").is_dir()


@pytest.fixture
def held(faulty, hold):
    return [*faulty, "hardware=cpu", f"task.args.hold={hold}", "output_dir=run"]


@pytest.mark.cold
def test_closing_the_terminal_saves_and_stops(held):
    terminal = Terminal('exec "$@"', LAUNCH, *held)
    terminal.until(lambda: len(metrics("run")) == 2)
    terminal.close()
    assert terminal.process.wait(TIMEOUT) == 0
    assert_stopped_after(3)


@pytest.mark.cold
@pytest.mark.sweep
def test_one_ctrl_c_on_a_pipeline_saves_and_stops(held):
    terminal = Terminal('"$@" | tee log; exit "${PIPESTATUS[0]}"', LAUNCH, *held)
    terminal.until(lambda: len(metrics("run")) == 2)
    os.write(terminal.ours, b"\x03")
    terminal.until(lambda: terminal.process.poll() is not None)
    terminal.close()
    assert_stopped_after(3)


@pytest.mark.cold
@pytest.mark.sweep
def test_torchrun_script_saves_on_a_hang_up_and_under_nohup_goes_on(held, hold):
    """In a folder whose name torchrun would take for a template."""
    write_only(*held, "output_dir=cost$$x ${local_rank}")
    Path("run").symlink_to("cost$$x ${local_rank}")
    terminal = Terminal("exec bash run/torchrun.sh")
    terminal.until(lambda: len(metrics("run")) == 2)
    terminal.close()
    # The task would hold its step until the stop file appears, which only a launcher makes.
    time.sleep(2)
    hold.unlink()
    terminal.process.wait(TIMEOUT)
    assert state() == "stopped"
    first = metrics("run")[-1]["step"]
    assert Path(f"run/checkpoints/step-{first}").is_dir()

    hold.touch()
    terminal = Terminal("exec nohup bash run/torchrun.sh")
    terminal.until(lambda: len(metrics("run")) == first + 2)
    terminal.close()
    time.sleep(2)
    hold.unlink()
    assert (terminal.process.wait(TIMEOUT), state()) == (0, "finished")


def test_paused_terminal_holds_up_no_worker(faulty):
    write_only(*faulty, "hardware=cpu", "output_dir=run")
    terminal = Terminal("exec bash run/torchrun.sh")
    termios.tcflow(terminal.theirs, termios.TCOOFF)  # Ctrl-S
    wait_until(lambda: Path("run/status.json").exists() and state() == "finished")
    termios.tcflow(terminal.theirs, termios.TCOON)
    assert terminal.process.wait(TIMEOUT) == 0
    terminal.close()


@pytest.mark.cold
@pytest.mark.sweep
def test_ctrl_z_and_suspended_workers_are_harmless(held, hold):
    """Each suspension outlasts hang_timeout."""
    arguments = [*held, "hardware.devices_per_node=2", "hardware.hang_timeout=15s", "task.args.step=2"]
    terminal = Terminal('set -m; "$@"; while [[ ! -e go ]]; do sleep 0.1; done; fg', LAUNCH, *arguments)
    terminal.until(lambda: metrics("run"))
    (launcher,) = psutil.Process(terminal.process.pid).children()
    job = launcher.children(recursive=True)
    job[-1].suspend()
    hold.unlink()  # so that the other rank waits for it in a collective
    wait_until(lambda: f"kill -CONT {job[-1].pid}" in call("status", "run").out)
    time.sleep(17)
    os.write(terminal.ours, b"\x1a")
    terminal.until(lambda: launcher.status() == psutil.STATUS_STOPPED)
    for each in job:  # as Slurm's suspend does
        each.suspend()
    time.sleep(17)
    for each in job:
        each.resume()
    Path("go").touch()
    terminal.until(lambda: terminal.process.poll() is not None)
    terminal.close()
    assert (terminal.process.returncode, state(), len(metrics("run"))) == (0, "finished", 6)


@pytest.mark.cold
@pytest.mark.sweep
def test_a_single_worker_is_reported_when_suspended_and_ended_when_frozen(held, hold):
    process = start(*held, "hardware.hang_timeout=10s", "task.args.fault=frozen")
    wait_until(lambda: len(metrics("run")) == 2)
    worker = psutil.Process(process.pid).children(recursive=True)[-1]
    worker.send_signal(signal.SIGSTOP)
    assert f"kill -CONT {worker.pid}" in next(line for line in process.stdout if "is suspended" in line)
    hold.unlink()
    worker.send_signal(signal.SIGCONT)
    told = process.communicate(timeout=TIMEOUT)[0]
    assert process.returncode == 1
    assert "is stuck in step 3" in told
    assert "It is frozen, or holds Python's lock" in told
    assert "in break_down" in Path("run/logs/rank-0.log").read_text()


@pytest.mark.sweep
def test_a_single_worker_that_freezes_is_ended_with_no_launcher_around_it(faulty):
    """As a job's script or a pod starts it."""
    write_only(*faulty, "hardware=cpu", "hardware.hang_timeout=10s", "task.args.fault=frozen", "output_dir=run")
    execute("bash", "run/torchrun.sh", expect=1)
    assert "is stuck in step 3" in launch("status", "run").out


def test_run_trains_to_its_end_when_nobody_reads(faulty):
    reading, writing = os.pipe()
    os.close(reading)
    command = [LAUNCH, *faulty, "hardware=cpu", "output_dir=run"]
    assert subprocess.run(command, stdout=writing, stderr=writing, timeout=TIMEOUT).returncode == 0
    assert "finished" in launch("status", "run").out
