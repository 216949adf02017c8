"""`launch check`"""

import os
import tempfile
import time
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from pathlib import Path

from launcher.check.parts import PARTS, VLLM_VARIABLE
from launcher.check.report import Report, Section
from launcher.check.runner import run_part
from launcher.cli.main import DONE, FAILED
from launcher.cli.screen import say
from launcher.errors import Refusal
from launcher.files import write_atomically
from launcher.hardware.inventory import take_inventory
from launcher.plan.readiness import check_torch
from launcher.spec.schema import Hardware

_STYLES = {"passed": None, "FAILED": "red", "skipped": "dim"}


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("parts", nargs="*", metavar="PART", help="which parts to run (all)")
    parser.add_argument(
        "--device", choices=["auto", "cuda", "cpu"], default="auto", help="auto: the cards, if there are any"
    )
    parser.add_argument("--report", type=Path, default=Path("launch-check.md"), metavar="FILE", help="(%(default)s)")
    parser.add_argument("--vllm", type=Path, metavar="FOLDER", help="a Python environment with vLLM, for `rl` to try")
    parser.formatter_class = RawDescriptionHelpFormatter
    parser.epilog = "parts:\n" + "\n".join(f"  {name:<12}{text}" for name, text in PARTS.items())


def _write(report: Report, path: Path) -> None:
    try:
        write_atomically(path, report.text())
    except OSError as error:
        raise Refusal(
            f"cannot write the report to {path}: {error.strerror}.", "Choose a place with --report."
        ) from None


def run(options: Namespace) -> int:
    if unknown := [part for part in options.parts if part not in PARTS]:
        raise Refusal(f"the check has no part {unknown[0]!r}.", f"Choose from: {', '.join(PARTS)}.")
    inventory = take_inventory(Hardware(nodes=1, device_type=options.device), to_run_here=True)
    check_torch(inventory.cards)
    if options.vllm:
        os.environ[VLLM_VARIABLE] = str(options.vllm.expanduser().absolute())
    for warning in inventory.warnings:
        say(warning, "yellow")
    with tempfile.TemporaryDirectory(prefix="launch-check-") as scratch:
        report = Report(inventory.cards, Path(scratch))
        for part in dict.fromkeys(options.parts or PARTS):
            section, started = report.sections.setdefault(part, Section()), time.monotonic()
            _write(report, options.report)
            say(f"{part}: {PARTS[part]}", "bold")
            for result in run_part(part, inventory.cards, Path(scratch)):
                section.results.append(result)
                _write(report, options.report)
                say(f"  {result.outcome:<9}{result.name}: {result.detail}", _STYLES[result.outcome])
            section.seconds = time.monotonic() - started
        _write(report, options.report)
    say(f"\n{report.summary()}. The report is {options.report}")
    return FAILED if report.count("FAILED") else DONE
