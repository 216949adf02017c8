"""Telling what became of a source's rows, with what to do about it."""

import re
from collections import Counter
from collections.abc import Iterator

from launcher.data.chat.layout import Templated, Untemplated
from launcher.data.formats import row_format_of
from launcher.data.parsing.columns import Columns
from launcher.data.parsing.transcripts import NOTHING_SHARED
from launcher.data.tally import Notice, Tally
from launcher.errors import Refusal
from launcher.models.heads import head_of
from launcher.spec.schema import Data, Source, Spec
from launcher.units import counted, listed

_MOST = 0.95
TOO_LONG = "Too long: "
_FATES = {
    "auto": "are left out, since a response without its end would teach the model never to stop",
    "drop": "are dropped",
    "cut": "lose their end or more, which teaches the model not to stop",
    "shorten": "lose their own end or their prompt's",
}


def notices(tally: Tally, source: Source, spec: Spec, chat: Templated | Untemplated | None) -> Iterator[str]:
    data = spec.data

    def first(what: Notice | str) -> str:
        """Without the source's own name, as a copy of it shares the cache."""
        return re.sub(r"^[/, ]+", "", tally.first_seen[what].removeprefix(source.path or ""))

    for reason, count in tally.dropped.items():
        yield f"Dropped {counted(count, 'row')} with {reason} (first: {first(reason)}).{_way_out(reason)}"
    for notice in Notice:
        if count := tally.notices[notice]:
            yield f"In {counted(count, 'row')}, {notice.value} (first: {first(notice)}).{_advice(notice, chat)}"
    if tally.unused_fields:
        yield f"Fields that are not used: {_by_rows(tally.unused_fields)}."
    if tally.as_text:
        yield (
            f"Names of special tokens stay text: {_by_rows(tally.as_text)}. "
            "data.special_tokens=tokens makes them tokens."
        )
    if tally.as_tokens:
        yield (
            f"Names of special tokens become those tokens: {_by_rows(tally.as_tokens)}. "
            "data.special_tokens=text keeps them as text."
        )
    if isinstance(chat, Templated) and tally.lengths and (end := chat.endings.unheeded):
        yield f"The template ends an answer with {end}, at which generation does not stop. Set model.eos_token to it."
    over = sum(count for length, count in tally.lengths.items() if length > data.max_length)
    if over:
        fate = f"{tally.responses_cut:,} of {counted(tally.responses, 'response')} {_FATES[data.too_long]}"
        if not head_of(spec).predicts_tokens and data.too_long in ("auto", "cut"):
            fate = "they are scored by their start"
        if spec.has_plain_inputs and data.too_long == "drop":
            fate = "they are dropped"
        elif spec.has_plain_inputs:
            fate = "their prompts lose their end" if head_of(spec).predicts_tokens else "their texts lose their end"
        if row_format_of(spec).is_prompt_only:
            fate = "they are left out, since a prompt that is cut would ask something else"
        yield (
            f"{TOO_LONG}{over:,} of {counted(tally.lengths.total(), 'row')} pass {data.max_length:,} tokens, "
            f"so {fate}. {_length_to_keep(tally, data)}"
        )


def _by_rows(counts: Counter[str]) -> str:
    most_first = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    return listed(f"{name[:40]} in {counted(count, 'row')}" for name, count in most_first)


def _way_out(reason: str) -> str:
    if reason.startswith("no label but"):
        return " If that is a class, list the classes in classify.labels."
    if reason == NOTHING_SHARED:
        return " If another field holds it, set data.prompt_field."
    field = re.search(r"in '(.+)', where only text|a false (.+), which", reason)
    return f" To train them all the same, set data.ignore_fields={field[1] or field[2]}." if field else ""


def _advice(notice: Notice, chat: Templated | Untemplated | None) -> str:
    if notice not in (Notice.REASONING_OFF, Notice.REASONING_CLOSED) or not isinstance(chat, Templated):
        return ""
    switches = [name for name in chat.template.unset_variables if re.search("think|reason", name)]
    return f" See {listed(f'model.template_args.{name}' for name in switches)}." if switches else ""


def _length_to_keep(tally: Tally, data: Data) -> str:
    kept, longest = 0, max(tally.lengths)
    for length in sorted(tally.lengths):
        if (kept := kept + tally.lengths[length]) >= _MOST * tally.lengths.total():
            break
    most = f", and {length} keeps {_MOST:.0%}" if data.max_length < length < longest else ""
    if tally.lengths_are_least:
        return f"It takes data.max_length={longest} or more to keep every row whole."
    smaller = " data.max_image_tokens makes images shorter." if tally.has_images else ""
    return f"data.max_length={longest} keeps every row whole{most}.{smaller}"


def nothing_to_train(tally: Tally, source: Source, columns: Columns, data: Data) -> Refusal:
    reasons = ", ".join(f"{count:,} with {reason}" for reason, count in tally.dropped.items())
    fixes = [_way_out(reason).strip() for reason in tally.dropped]
    if any("template" in reason for reason in tally.dropped):
        fixes.append("Choose another template with model.chat_template.")
    if tally.lengths:
        fixes.append(_length_to_keep(tally, data))
    return Refusal(
        f"none of the {tally.rows:,} rows of {source.path} has anything to train on: {reasons}.",
        f"It was read as {columns}.",
        *fixes,
    )
