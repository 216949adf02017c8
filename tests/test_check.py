"""`launch check` in its CPU mode. `make gpu-check DEVICE=cpu` runs all of its parts."""

import math
import socket
from pathlib import Path

import pytest

from launcher.check import tiny
from launcher.check.batch import run_together
from launcher.check.bench import Bench, steps_of
from launcher.check.footprint import judge_peak
from launcher.check.parts import kernels
from launcher.check.result import attempt, within

from support.commands import TIMEOUT, call, launch, refused, write_only


@pytest.mark.slow
def test_parts_run_alone_and_write_one_report():
    launch("check", "kernels", "memory", "--device", "cpu", "--report", "report.md", timeout=2 * TIMEOUT)
    report = Path("report.md").read_text()
    assert "15 passed, 0 failed" in report or "22 passed, 0 failed" in report, report  # more with torch's CUDA build
    assert "the CPU, which shows nothing about GPUs" in report
    assert [line.split()[1] for line in report.splitlines() if line.startswith("## ")] == ["kernels", "memory"]


def test_part_that_crashes_keeps_its_earlier_results_and_fails_the_check(monkeypatch):
    line = '{"name": "first", "outcome": "passed", "detail": "fine"}'
    Path("python").write_text(f"#!/bin/sh\necho '{line}'\necho rank 0 on $(hostname) in $PWD >&2\nkill -SEGV $$\n")
    Path("python").chmod(0o755)
    monkeypatch.setattr("sys.executable", str(Path("python").absolute()))
    assert "2 passed, 2 failed" in call("check", "train", "speed", "--device", "cpu", expect=1).out
    report = Path("launch-check.md").read_text()
    assert "| the rest of this part | FAILED | its process ended with code -11 |" in report
    assert "rank 0 on HOST in TMP" in report
    assert f" {socket.gethostname()} " not in report


@pytest.mark.slow
def test_run_that_takes_the_workers_down_fails_alone(faulty):
    for name in ("crash", "none"):
        write_only(*faulty, "hardware=cpu", f"task.args.fault={name}", f"output_dir={name}")
    run_together([Path("crash").absolute(), Path("none").absolute()])
    assert attempt("", steps_of, Path("crash")).detail == "the workers ended with code -11"
    assert len(steps_of(Path("none"))) == 6


def test_wrong_results_fail(monkeypatch, tmp_path):
    assert [attempt("", judge_peak, each, 100).outcome for each in (1, 89, 100, 130)] == [
        *("FAILED", "FAILED", "passed", "FAILED")
    ]
    assert attempt("", within, [1.0, math.nan], [1.0, 1.0], 0.1, "losses").outcome == "FAILED"
    monkeypatch.setattr("launcher.kernels.chunked_loss.logit_transform", lambda config: (1.1, None))
    monkeypatch.setattr(tiny, "ARCHITECTURES", {"llama": {}})
    outcomes = {result.name: result.outcome for result in kernels.run(Bench("cpu", tmp_path))}
    assert outcomes["llama in bf16"] == "FAILED"


def test_refusals():
    assert "Choose from: train, kernels" in refused("check", "kernel")
    assert "cannot write the report" in refused("check", "--device", "cpu", "--report", "absent/report.md")
