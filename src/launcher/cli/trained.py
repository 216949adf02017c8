"""Choosing the checkpoint that `export` and `sample` read."""

from argparse import ArgumentParser

from launcher.cli.screen import say
from launcher.errors import Refusal
from launcher.run.checkpoints import Checkpoint, choose
from launcher.run.folder import RunFolder
from launcher.run.resume import changed_weights


def add_checkpoint_option(parser: ArgumentParser) -> None:
    parser.add_argument("--checkpoint", default="last", metavar="WHICH", help="last, best, or a step (last)")


def chosen_checkpoint(folder: RunFolder, which: str) -> Checkpoint:
    checkpoint, notes = choose(folder, which)
    spec = folder.plan().spec
    for note in notes:
        say(note, "yellow")
    if spec.method != "full" and "model.name" in changed_weights(spec, checkpoint.manifest()):
        raise Refusal(
            f"the weights of {spec.model.name} have changed since these adapters were trained on them.",
            "Put the earlier ones back; if they were a run's result, `launch export` that run's earlier checkpoint.",
        )
    return checkpoint
