"""The `launch` command: picks a subcommand, and turns its outcome into an exit code."""

import argparse
import difflib
import gc
import importlib
import io
import logging
import os
import sys
from contextlib import nullcontext
from typing import NoReturn

from launcher.errors import Refusal, RunError, RunFailed, file_refusal
from launcher.noise import quiet_libraries
from launcher.redact import redact
from launcher.terminal import discard_output, outliving_the_display, printable

DONE, FAILED, REFUSED, INTERRUPTED = 0, 1, 2, 130

# Each is a module here, imported only when it runs: most need torch, which takes seconds.
COMMANDS = {
    "plan": ("KEY=VALUE…", "Show the plan. Needs no GPU, weights or data. With -m, compare several."),
    "rehearse": ("KEY=VALUE…", "Run the planned strategy for a few steps on CPU, with a shrunken model."),
    "prepare": ("KEY=VALUE…", "Fetch the model and tokenise the data, so that the run needs no network."),
    "data": ("KEY=VALUE…", "Show what will be trained on."),
    "submit": ("KEY=VALUE…", "Plan, fetch, and send the job to Slurm or Kubernetes."),
    "resume": ("RUN [KEY=VALUE…]", "Continue a run or its copy at a URL, on other hardware if given."),
    "runs": ("[FOLDER]", "List runs."),
    "status": ("RUN", "Show how a run is doing."),
    "logs": ("RUN", "Print a run's log, from its folder or its pod."),
    "stop": ("RUN", "Save a checkpoint and stop."),
    "report": ("RUN…", "Write one HTML page with curves, placement and the plan."),
    "eval": ("[RUN] [KEY=VALUE…]", "Score a run, or a model as it is. With --compare, before and after."),
    "export": ("RUN [model.name=…]", "Write a merged model. With --push, upload it."),
    "sample": ("RUN PROMPT", "Generate text with a run's model."),
    "import": ("FILE", "Print a recipe for an Axolotl or LLaMA-Factory config."),
    "doctor": ("[FILE…]", "Check this machine, or someone's launch files and logs."),
    "check": ("[PART…]", "Prove the product on this machine's cards, offline, and write a report."),
    "list": ("", "List recipes and hardware."),
    "keys": ("[PREFIX]", "List the keys that can be set."),
    "fork": ("RECIPE NAME", "Copy a recipe to ./recipes/NAME.yaml."),
    "completion": ("[bash|zsh]", "Print the shell's completion set-up."),
    "job": ("STEP [KEY=VALUE…]", "What a batch script or a pod runs."),
}
_VERBS = ("resume", "export", "sample", "stop", "fork", "submit", "report", "check", "import")
_STARTING_RUNS = ("train", "resume", "submit")


def _usage() -> str:
    rows = [
        ("KEY=VALUE…", "Plan, show the plan, train."),
        ("-m KEY=A,B…", "The same for each of several values, in turn."),
        ("KEY=VALUE… --cfg job", "Print the composed recipe, and start nothing."),
    ]
    rows += [(f"{name} {arguments}", text) for name, (arguments, text) in COMMANDS.items()]
    return "\n".join(
        [
            "State what to fine-tune and on what.\n",
            *(f"  launch {call:<28}{text}" for call, text in rows),
            "\nFor example: launch recipe=quickstart hardware=2cpu train.steps=20",
            "`launch COMMAND --help` shows a command's options.",
        ]
    )


def dispatch(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        print(_usage())
        return DONE
    if arguments[0] == "--version":
        from importlib.metadata import version

        print(version("launcher"))
        return DONE
    name = arguments[0] if arguments[0] in COMMANDS else "train"
    if name == "train" and "=" not in arguments[0] and not arguments[0].startswith("-"):
        close = difflib.get_close_matches(arguments[0], COMMANDS, n=1)
        hint = f"Did you mean `launch {close[0]}`?" if close else f"To train a recipe: launch recipe={arguments[0]}"
        raise Refusal(f"{arguments[0]!r} is neither a command nor KEY=VALUE.", hint)
    command = importlib.import_module(f"launcher.cli.{name}")
    called, (shape, text) = ("launch", ("KEY=VALUE…", "")) if name == "train" else (f"launch {name}", COMMANDS[name])
    parser = argparse.ArgumentParser(
        prog=called, usage=f"{called} {shape} [options]", description=text, allow_abbrev=False
    )
    if hasattr(command, "add_options"):
        command.add_options(parser)
    given = arguments if name == "train" else arguments[1:]
    if "=" in shape:
        options, overrides = parser.parse_known_args(given)
        options.overrides = overrides
    else:
        options = parser.parse_args(given)
    with outliving_the_display() if name in _STARTING_RUNS else nullcontext():
        return int(command.run(options) or DONE)


def _complain(text: str) -> None:
    with outliving_the_display():
        print(printable(redact(text)), file=sys.stderr)


def complain_of(failure: RunFailed) -> None:
    _complain(f"\nThe run failed: {failure}")


def main() -> NoReturn:
    gc.set_threshold(100_000)  # collections take a fifth of the time that importing torch and transformers does
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # bars and users' text, in an ASCII locale
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)  # it logs to stdout
    quiet_libraries()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    verb = next((word for word in sys.argv[1:2] if word in _VERBS), "launch")
    try:
        code = dispatch(sys.argv[1:])
        sys.stdout.flush()
    except RunFailed as failure:
        complain_of(failure)
        code = FAILED
    except RunError as error:
        _complain(f"Failed: {error}")
        code = FAILED
    except Refusal as refusal:
        _complain(f"Cannot {verb}: {refusal}")
        code = REFUSED
    except KeyboardInterrupt:
        code = INTERRUPTED
    except BrokenPipeError:  # as under `| head`
        discard_output(sys.stdout)
        code = DONE
    except OSError as error:
        _complain(f"Cannot {verb}: {file_refusal(error)}")
        code = REFUSED
    gc.freeze()  # and another second at exit
    sys.exit(code)
