"""What the benchmarks share."""

import json
import subprocess
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

from launcher.cli.main import dispatch


def plan(*arguments: object) -> dict[str, Any]:
    """`launch plan --json`, in this process."""
    with redirect_stdout(StringIO()) as printed:
        dispatch(["plan", *map(str, arguments), "--json"])
    return json.loads(printed.getvalue())


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n")[:-1]] if path.exists() else []


def launch(*arguments: object) -> str:
    """The real command, in a process of its own. Returns what it prints."""
    return subprocess.run(
        [sys.executable, "-m", "launcher", *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True
    ).stdout
