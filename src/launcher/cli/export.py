"""`launch export`"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from launcher.api.run import RESULT, Run
from launcher.cli.display import Screen


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("run", help="the run folder")
    parser.add_argument("--checkpoint", default=RESULT, metavar="WHICH", help="last, best, or a step (the result's)")
    parser.add_argument("--out", type=Path, metavar="DIR", help="where to write it (RUN/exports/step-N)")
    parser.add_argument("--dtype", choices=["fp32", "bf16", "fp16"], help="of the weights (the run's precision)")
    parser.add_argument("--push", metavar="REPO", help="upload it to this repository on the hub, a private one")
    parser.add_argument("--public", action="store_true", help="let that repository be public")
    parser.add_argument("--replace", action="store_true", help="remove another model that is in that repository")
    parser.add_argument("--unproved", action="store_true", help="do not load it and compare it with the run")


def run(options: Namespace) -> None:
    Run(options.run, display=Screen()).export(
        options.out,
        checkpoint=options.checkpoint,
        dtype=options.dtype,
        overrides=options.overrides,
        push=options.push,
        public=options.public,
        replace=options.replace,
        proof=not options.unproved,
    )
