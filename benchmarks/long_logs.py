"""The time and memory that `launch doctor` takes for logs of 1 GB, each of which ends in one real error."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from launcher.check.report import markdown
from launcher.units import size

BYTES, LINES = 10**9, 4000
ENDING = "[rank1]: torch.OutOfMemoryError: CUDA out of memory.\n"


def _step(index: int) -> str:
    values = {"loss": round(random.random(), 4), "grad_norm": random.random(), "learning_rate": 2e-05}
    return f"[rank{index % 8}]: {values}\n {index % 100}%|██▎       | {index}/9999 [01:02<09:11,  1.2it/s]\r"


def _warning(index: int) -> str:
    return f"[rank{index % 8}]: n1:7:7 [0] misc/ibvwrap.cc:94 NCCL WARN Call to ibv_open_device failed\n"


def _sample(_: int) -> str:
    word = "".join(random.choices("abcdefghij", k=12))
    return (
        f"completion: the call gives ValueError: {word} is wrong\n"
        + "more text of a sample that the model wrote\n" * 21
    )


KINDS = {"steps and progress bars": _step, "one warning": _warning, "different errors": _sample}


def _measure(log: Path, entry: Callable[[int], str]) -> tuple[str, str]:
    with log.open("wb") as file:
        while file.tell() < BYTES:
            file.write("".join(map(entry, range(LINES))).encode())
        file.write(ENDING.encode())
    began = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-m", "launcher", "doctor", "--json", log], stdout=subprocess.PIPE
    ) as doctor:
        findings = json.loads(doctor.stdout.read())
        peak = os.wait4(doctor.pid, 0)[2].ru_maxrss * 1024
    assert findings[0]["id"] == "device-memory", findings
    return f"{time.monotonic() - began:.0f} s", size(peak)


def main() -> None:
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        rows = [(name, *_measure(Path(folder, "train.log"), entry)) for name, entry in KINDS.items()]
    print(markdown(["1 GB of", "time", "peak memory"], rows))


if __name__ == "__main__":
    main()
