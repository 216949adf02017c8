"""Naming why a template fails: the template itself, a variable that it needs, or the row."""

import re
from itertools import pairwise

from launcher.data.chat.dialect import Dialect
from launcher.data.chat.template import OTHER_TEMPLATE, Rejected
from launcher.data.dialogue import Dialogue, Message
from launcher.errors import Refusal
from launcher.units import listed

_OTHER = "choose another template with model.chat_template."


def explain(rejection: Rejected, dialogue: Dialogue, dialect: Dialect) -> Refusal:
    said, unset = str(rejection), dialect.template.unset_variables
    words = f"The template says: {said}"
    named = [name for name in unset if re.search(rf"\b{name}\b", said)]
    if named and (f"'{named[0]}' is undefined" in said or not dialect.works):
        return Refusal(f"the chat template needs the variable {named[0]}.", f"Set model.template_args.{named[0]}.")
    if not dialect.works:
        variables = unset and f"It reads {listed(unset)}, which model.template_args.NAME sets."
        return Refusal(
            f"the chat template fails even on one question and its answer: {said}", variables or "", OTHER_TEMPLATE
        )
    messages = dialogue.messages
    if not dialect.has_calls and (dialogue.tools or any(each.calls or each.role == "tool" for each in messages)):
        return Refusal(
            "this row uses tools, and the chat template has no form for tool calls.",
            words,
            f"Remove such rows, or {_OTHER}",
        )
    if oddity := _oddity(messages) or (not dialogue.tools and "NoneType" in said and "no tools are defined"):
        return Refusal(
            f"the chat template rejects this dialogue, in which {oddity}.", words, f"Mend the row, or {_OTHER}"
        )
    return Refusal(f"the chat template rejects this dialogue: {said}", f"Mend the row, or {_OTHER}")


def _oddity(messages: list[Message]) -> str | None:
    """What templates commonly object to."""
    for number, (before, message) in enumerate(pairwise(messages), 2):
        if message.role == "system":
            return f"message {number} is a system prompt that does not come first"
        if message.role == before.role != "tool":
            return f"messages {number - 1} and {number} are both the {message.role}'s"
        if len(message.calls) > 1:
            return f"message {number} makes several tool calls at once"
    if next(message.role for message in messages if message.role != "system") != "user":
        return "the user does not speak first"
    return None


def left_out(index: int, message: Message) -> Refusal:
    return Refusal(
        f"the chat template leaves out message {index + 1} ({message.role}), "
        "so the model would not be trained on this dialogue as it stands.",
        f"Change the row, or {_OTHER}",
    )
