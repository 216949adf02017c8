"""Running `launch`: as a real process, or inside the test's process."""

import contextlib
import gc
import io
import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest

from launcher.cli.main import main

LAUNCH = str(Path(sys.executable).with_name("launch"))
ROOT = Path(__file__).parents[2]
TIMEOUT = 400  # for one command or run: it ends a hang, and is no claim about speed


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err


def execute(*command, expect=0, timeout=TIMEOUT, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options)
    assert expect is None or done.returncode == expect, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return Result(done.returncode, done.stdout, done.stderr)


def launch(*arguments, expect=0, **options):
    result = execute(LAUNCH, *arguments, expect=expect, **options)
    assert "Traceback" not in result.text, result.text
    return result


def start(*arguments, **options):
    command = [LAUNCH, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def call(*arguments, expect=0):
    """The real entry point, without the seconds that a new process takes to import torch."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["launch", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    gc.unfreeze()
    assert expect is None or ended.value.code == expect, out.getvalue() + err.getvalue()
    return Result(ended.value.code, out.getvalue(), err.getvalue())


def refused(*arguments):
    return call(*arguments, expect=2).err


def plan(*arguments):
    return json.loads(call("plan", *arguments, "--json").out)


def write_only(*arguments, expect=0):
    """All that `launch` or `launch resume` does before it starts the workers."""
    with mock.patch("launcher.api.training._attempt", return_value=None):
        return call(*arguments, expect=expect)


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def metrics(folder):
    path, error = Path(folder, "metrics.jsonl"), Path(folder, "error.txt")
    assert not error.exists(), error.read_text()
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def curve(lines, *names):
    lines = metrics(lines) if isinstance(lines, Path) else lines
    return [line[name] for line in lines for name in names or ("loss", "grad_norm")]


def wait_until(condition, seconds=TIMEOUT):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value
