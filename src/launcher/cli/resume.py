"""`launch resume`"""

from argparse import ArgumentParser, Namespace

from launcher.api.run import Run
from launcher.cli.display import Screen
from launcher.run.store import is_url
from launcher.spec.layers import key_of


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("run", help="the run folder, or the URL of its copy")
    parser.add_argument(
        "--allow-changes", action="store_true", help="go on although overrides or changed data alter the result"
    )
    parser.add_argument("--no-start", action="store_true", help="only write the files anew, as for nodes without Slurm")


def run(options: Namespace) -> None:
    overrides = options.overrides
    if is_url(options.run):
        places = [each.partition("=")[2] for each in overrides if key_of(each) == "output_dir"]
        found = Run.fetch(options.run, places[-1] if places else None, display=Screen())
        overrides = [each for each in overrides if key_of(each) != "output_dir"]
    else:
        found = Run(options.run, display=Screen())
    found.resume(overrides=overrides, allow_changes=options.allow_changes, start=not options.no_start)
