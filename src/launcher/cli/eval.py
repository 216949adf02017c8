"""`launch eval`"""

import json
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from launcher.api.display import Display
from launcher.api.evaluating import evaluate_as_it_is, sets_length
from launcher.api.job import Job
from launcher.api.run import RESULT, Run
from launcher.cli.display import Screen
from launcher.cli.screen import say, show, table
from launcher.errors import Refusal
from launcher.files import local_path
from launcher.run.bad_rows import place_of
from launcher.run.evaluation import Evaluation, comparison_warning, metric_rows, telling_answers
from launcher.terminal import printable
from launcher.units import counted

_SHOWN_CHARACTERS, _SHOWN_ROWS = 400, 10


class _BesideJson(Display):
    def say(self, text: str) -> None:
        print(printable(text), file=sys.stderr)

    def warn(self, text: str) -> None:
        self.say(text)


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--compare", action="store_true", help="evaluate the untuned model too")
    parser.add_argument("--checkpoint", metavar="WHICH", help="last, best, or a step (that of the result)")
    parser.add_argument("--examples", type=int, default=3, metavar="N", help="how many answers to show (3)")
    parser.add_argument("--rows", metavar="FILE", help="write each example's loss here, for the training data too")
    parser.add_argument("--json", action="store_true", help="print just the metrics; the untuned model's are `before`")


def _evaluate(options: Namespace) -> list[Evaluation]:
    words, display = list(options.overrides), _BesideJson() if options.json else Screen()
    runs = [word for word in words if not word.startswith(("-", "~")) and ("=" not in word or Path(word).is_dir())]
    if not runs:
        if options.compare or options.checkpoint:
            raise Refusal("--compare and --checkpoint are for a run.", "Use: launch eval RUN --compare")
        rows = local_path("--rows", options.rows) if options.rows else None
        return [evaluate_as_it_is(Job(overrides=words).spec, display, sets_length(words), rows)]
    words.remove(runs[0])
    path, which = Path(runs[0]), options.checkpoint or RESULT
    if path.parent.name == "checkpoints":
        path, which = path.parent.parent, path.name
    tuned = [False, True] if options.compare else [True]
    return Run(path, display=display).evaluations(overrides=words, checkpoint=which, tuned=tuned, rows=options.rows)


def _show(evaluations: list[Evaluation], examples: int) -> None:
    names = [each.name for each in evaluations] + (["change"] if len(evaluations) == 2 else [])
    say(f"\nOn {evaluations[0].data} ({evaluations[0].counts})", "bold")
    drawn = table("", *names, right=tuple(names))
    for row in metric_rows(evaluations):
        drawn.add_row(*row)
    show(drawn)
    if warning := comparison_warning(evaluations):
        say(warning, "yellow")
    for answers in telling_answers(evaluations, examples):
        say("\n" + answers[0].prompt.strip()[-_SHOWN_CHARACTERS:], "bold")
        said = {f"{name} ({each.score:g})": each.answer for name, each in zip(names, answers, strict=False)}
        for name, text in {"expected": answers[0].expected, **said}.items():
            say(f"  {name + ':':<15}" + text.strip()[:_SHOWN_CHARACTERS].replace("\n", "\n" + " " * 17))


def _show_worst(rows: dict[str, Any], file: str) -> None:
    say(f"\nThe losses of {counted(rows['examples'], 'example')} are in {file}, the highest first.", "bold")
    drawn = table("loss", "split", "from", right=("loss",))
    for line in rows["worst"][:_SHOWN_ROWS]:
        drawn.add_row(f"{float(line['loss']):.4f}", line["split"], place_of(line))
    show(drawn)


def run(options: Namespace) -> None:
    *before, last = evaluations = _evaluate(options)
    if options.json:
        print(json.dumps(last.metrics | ({"before": before[0].metrics} if before else {}), indent=2))
        return
    if last.metrics:
        _show(evaluations, options.examples)
    if last.rows:
        _show_worst(last.rows, options.rows)
