"""`launch export`"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from launcher.cli.screen import say
from launcher.cli.trained import add_checkpoint_option, chosen_checkpoint
from launcher.errors import Refusal, RunError, first_line
from launcher.files import building_folder
from launcher.run.folder import RunFolder


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("run", help="the run folder")
    add_checkpoint_option(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help="where to write it (RUN/exports/step-N)")
    parser.add_argument("--dtype", choices=["fp32", "bf16", "fp16"], help="of the weights (the run's precision)")


def run(options: Namespace) -> None:
    folder = RunFolder.existing(options.run)
    plan = folder.plan()
    checkpoint = chosen_checkpoint(folder, options.checkpoint)
    target = (options.out or folder.path / "exports" / checkpoint.path.name).expanduser().absolute()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise Refusal(f"{target} exists already.", "Remove it, or choose another place with --out.")
    if plan.spec.task.target and options.dtype:
        raise Refusal("--dtype is for language models; a task's own model is written as it was built.")
    from launcher.models.place import DTYPES
    from launcher.train.language_result import LanguageResult
    from launcher.train.result import save_own_model

    try:
        with building_folder(target) as partial:
            if plan.spec.task.target:
                save_own_model(folder, plan, checkpoint.path, partial)
            else:
                LanguageResult(plan, checkpoint.path, DTYPES.get(options.dtype)).save_merged(partial)
    except OSError as error:
        raise RunError(f"cannot write {target}: {first_line(error)}") from None
    if plan.spec.method in ("qlora", "lora_int8"):
        say("The adapters were merged into the dequantised base, which is what they were trained on.")
    say(f"Wrote step {checkpoint.step} to {target}")
