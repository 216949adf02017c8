"""`launch report`"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from launcher.cli.screen import say
from launcher.errors import Refusal
from launcher.files import local_path, write_atomically
from launcher.run.folder import RunFolder
from launcher.run.report import report_page


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="run folders or a sweep's folder; several are overlaid")
    parser.add_argument("--out", type=Path, metavar="FILE", help="where to write it (report.html in the first folder)")


def _folders(name: str) -> list[RunFolder]:
    inside = sorted(Path(name).glob("*/plan.json"), key=lambda plan: (len(plan.parent.name), plan))
    return [RunFolder(plan.parent) for plan in inside] or [RunFolder.existing(name)]


def run(options: Namespace) -> None:
    folders = [folder for name in options.runs for folder in _folders(name)]
    first = Path(options.runs[0])
    target = (
        local_path("--out", options.out)
        if options.out
        else (first if first.is_dir() else folders[0].path) / "report.html"
    )
    try:
        write_atomically(target, report_page(folders))
    except OSError as error:
        raise Refusal(f"cannot write {target}: {error.strerror}.", "Choose another place with --out.") from None
    say(f"Wrote {target}")
