"""`launch data`"""

import json
import sys
from argparse import ArgumentParser, Namespace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.text import Text

from launcher.api.display import Display
from launcher.api.planning import resolved
from launcher.cli.screen import console, say, show, table, tokenising
from launcher.models.heads import head_of
from launcher.spec.compose import compose
from launcher.tasks import kind_of
from launcher.tasks.earlier_runs import with_stand_ins
from launcher.terminal import printable
from launcher.units import counted

if TYPE_CHECKING:
    from launcher.data.corpus import Corpus
    from launcher.data.examples import Example, Tokens

_BINS, _BAR, _SHOWN_CHARACTERS = 8, 40, 600


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one line an example: input_ids and labels")
    parser.add_argument("--eval", action="store_true", help="show the evaluation examples instead")
    parser.add_argument("--examples", type=int, default=3, metavar="N", help="how many to show (3)")


def _as_json(example: "Example", corpus: "Corpus") -> str:
    line: dict[str, Any] = dict(corpus.row_format.shown_fields(example))
    for side, sequence in corpus.row_format.shown_sequences(example).items():
        prefix = "" if side in ("", "chosen") else f"{side}_"
        line |= {f"{prefix}input_ids": sequence.ids.tolist(), f"{prefix}labels": sequence.labels().tolist()}
        if sequence.media:
            line[f"{prefix}media"] = [
                {"kind": each.kind, "size": each.size, "start": each.start, "end": each.end} for each in sequence.media
            ]
    return json.dumps(line)


def _highlighted(sequence: "Tokens", tokenizer: Any) -> Text:
    text, start = Text(), 0
    for media in sequence.media:
        text.append(_text_between(sequence, start, media.start, tokenizer))
        file = f"{Path(media.place.file).name}, " if media.place and not media.place.part else ""
        text.append(printable(f"⟨{file}{media}: {counted(media.end - media.start, 'token')}⟩"), "cyan")
        start = media.end
    return text.append(_text_between(sequence, start, len(sequence.ids), tokenizer))


def _text_between(sequence: "Tokens", start: int, end: int, tokenizer: Any) -> Text:
    text, pairs = Text(), zip(sequence.ids[start:end].tolist(), sequence.loss_mask[start:end].tolist(), strict=True)
    for trained, run in groupby(pairs, lambda pair: pair[1]):
        piece = tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False)
        if len(piece) > _SHOWN_CHARACTERS:
            piece = f"{piece[: _SHOWN_CHARACTERS // 2]} […] {piece[-_SHOWN_CHARACTERS // 2 :]}"
        piece = "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in piece)
        text.append(f"⟦{piece}⟧" if trained else piece, "green" if trained else "dim")
    return text


def _histogram(corpus: "Corpus") -> None:
    import numpy as np

    sizes = corpus.train.sizes()
    width = -(-(int(np.ptp(sizes)) + 1) // _BINS)
    counts = np.bincount((sizes - sizes.min()) // width)
    drawn = table("tokens", "examples", "", right=("tokens", "examples"))
    for index, count in enumerate(counts):
        low = sizes.min() + index * width
        drawn.add_row(
            f"{low:,}-{min(low + width - 1, sizes.max()):,}", f"{count:,}", "█" * -(-_BAR * count // counts.max())
        )
    show(drawn)


def run(options: Namespace) -> None:
    spec = compose(options.overrides)
    kind_of(spec).require_language_model(spec, "makes its own examples, which this command cannot show.")
    from launcher.data.facts import prepare_data
    from launcher.models.tokenizer import load_tokenizer

    spec = resolved(with_stand_ins(spec, for_unmerged=True), Display(), fetch=False)
    tokenizer = load_tokenizer(spec.model)
    with tokenising() as progress:
        data, corpus = prepare_data(spec, tokenizer, progress)
    examples = corpus.eval if options.eval else corpus.train
    if options.json:
        for notice in data.notices:
            print(printable(notice), file=sys.stderr)
        for example in examples:
            print(_as_json(example, corpus))
        return
    for note in filter(None, (*data.notes, data.describe_classes(), *data.mix)):
        say(note)
    for notice in data.notices:
        say(notice, "yellow")
    trained = sum(each.targets for each in corpus.summaries) / sum(each.tokens for each in corpus.summaries)
    are_prompts = corpus.row_format.is_prompt_only
    fate = "all of them prompts" if are_prompts else f"{trained:.0%} of them trained"
    if data.streams:
        say(f"The data is {data.describe_size()}. What follows is of the rows that are read first.")
    say(f"{counted(data.examples, 'example')} to train on, with {counted(data.tokens, 'token')}, {fate}.")
    say(f"{counted(data.eval_examples, 'example')} to evaluate on. The run takes {counted(data.steps, 'step')}.\n")
    _histogram(corpus)
    for index in range(min(options.examples, len(examples))):
        example = examples[index]
        fields = "".join(f", {name} {value}" for name, value in corpus.row_format.shown_fields(example).items())
        marks = "⟦trained⟧ tokens are" if head_of(spec).predicts_tokens else "the ⟦scored⟧ token is"
        marks = "⟦what counts⟧ is" if spec.has_plain_inputs and not head_of(spec).predicts_tokens else marks
        marks = "the model goes on from here" if are_prompts else f"{marks} marked"
        for side, sequence in corpus.row_format.shown_sequences(example).items():
            say(f"\nExample {index + 1}{side and ', '}{side}{fields}; {marks}", "bold")
            console.print(_highlighted(sequence, tokenizer), soft_wrap=True)
