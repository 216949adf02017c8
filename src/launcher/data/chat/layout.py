"""From a dialogue to examples.

The rule: a trained turn is what the model would have to generate, after exactly the text that it would be given at
inference, up to and including its end token. So each turn is made from its own inference prompt, and joins the example
before it only if that prompt starts with that example, to the letter.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from launcher.data.chat.coverage import end_of, end_of_call
from launcher.data.chat.dialect import ANSWERED, QUESTION, RESULT, Dialect
from launcher.data.chat.endings import Endings
from launcher.data.chat.prompts import Prompt, Prompts, in_stretches
from launcher.data.chat.rejections import explain, left_out
from launcher.data.chat.targets import Target
from launcher.data.chat.template import Rejected, Template
from launcher.data.chat.tokenise import Turn
from launcher.data.dialogue import Call, Dialogue, Message
from launcher.data.media.items import MARKER
from launcher.data.rows import Dropped
from launcher.data.tally import Notice
from launcher.errors import Refusal

_INDENT = re.compile(r"\n*(  |\t)")
_NO_CALLS = "a tool call that the template leaves out"


@dataclass
class RenderedDialogue:
    """A dialogue as text."""

    examples: list[list[Turn]] = field(default_factory=list)
    notices: set[Notice] = field(default_factory=set)
    skipped: int = 0
    """Turns that were not laid out, as they start past the length limit."""


class Untemplated:
    """For a model with no template: the prompt, a line break, the response and EOS."""

    framing = ""

    def __init__(self, eos: str) -> None:
        self.eos = eos

    def prompt(self, messages: list[Message]) -> str:
        return "".join(message.content + "\n" for message in messages)

    def lay_out(self, dialogue: Dialogue, is_past_limit: Callable[[str], bool]) -> RenderedDialogue:
        *before, answer = dialogue.messages
        if [message.role for message in before] not in (["user"], ["system", "user"]):
            raise Refusal(
                "this is a conversation, and the model has no chat template to mark its turns.",
                "Add model.chat_template=plain, which needs no new tokens, or start from an instruction-tuned model.",
            )
        if answer.calls:
            raise Dropped("a tool call, which takes a chat template")
        target = answer.tagged_reasoning + answer.content.removesuffix(self.eos) + self.eos
        laid = RenderedDialogue([[Turn(self.prompt(before), target, self.eos)]])
        if dialogue.tools:
            laid.notices.add(Notice.TOOLS)
        if answer.reasoning and not answer.inline:
            laid.notices.add(Notice.REASONING_WRITTEN)
        return laid


class Templated:
    """Renders dialogues with a model's chat template. `lay_out` gives the prompt and target of each trained turn."""

    def __init__(
        self, tokenizer: Any, template_args: dict[str, Any], stops: list[str], after_end: bool = False
    ) -> None:
        self.after_end = after_end
        """Whether a turn's target goes on behind its end token."""
        self.template = Template(tokenizer, template_args)
        self.dialect = Dialect(self.template)
        self.endings = Endings(tokenizer, stops, self.dialect)
        self.framing = self.dialect.framing

    def prompt(self, messages: list[Message]) -> str:
        try:
            return self.template.prompt(self.dialect.form.write(messages))
        except Rejected as rejection:
            raise explain(rejection, Dialogue(messages), self.dialect) from None

    def lay_out(self, dialogue: Dialogue, is_past_limit: Callable[[str], bool]) -> RenderedDialogue:
        laid = RenderedDialogue()
        if not self.dialect.has_system_role and any(message.role == "system" for message in dialogue.messages):
            dialogue = replace(dialogue, messages=_with_system_as_user(dialogue.messages))
            laid.notices.add(Notice.SYSTEM_MOVED)
        try:
            _Layout(self, dialogue, laid).fill(is_past_limit)
        except Rejected as rejection:
            raise explain(rejection, dialogue, self.dialect) from None
        return laid


def _with_system_as_user(messages: list[Message]) -> list[Message]:
    moved: list[Message] = []
    for before, message in zip([None, *messages], messages, strict=False):
        if before and before.role == "system" and message.role in ("system", "user"):
            moved[-1] = replace(message, role="user", content=f"{moved[-1].content}\n\n{message.content}".lstrip("\n"))
        else:
            moved.append(replace(message, role="user") if message.role == "system" else message)
    return moved


class _Layout:
    def __init__(self, chat: Templated, dialogue: Dialogue, laid: RenderedDialogue) -> None:
        self.template, self.form, self.endings, self.laid = chat.template, chat.dialect.form, chat.endings, laid
        self.messages, self.tools = dialogue.messages, self.form.tools(dialogue.tools)
        self.chat = self.form.write(self.messages)
        self.prompts = Prompts(self.template, self.chat, self.tools)
        self.so_far, self.checked, self.after_end = "", 0, chat.after_end

    def fill(self, is_past_limit: Callable[[str], bool]) -> None:
        for index, prompt in self._prompts(is_past_limit):
            joins = bool(self.so_far) and prompt.text.startswith(self.so_far)
            context = prompt.text[len(self.so_far) :] if joins else prompt.text
            self._check_context(index, prompt, context)
            target, end = self._target(index, prompt)
            if not joins:
                self.laid.examples.append([])
            self.laid.examples[-1].append(Turn(context, target, end))
            self.so_far, self.checked = prompt.text + target, index + 1
        if len(self.laid.examples) > 1:
            self.laid.notices.add(Notice.SPLIT)
        if self.tools and self._ignores_tools(prompt):
            self.laid.notices.add(Notice.TOOLS)

    def _ignores_tools(self, prompt: Prompt) -> bool:
        try:
            return self.template.prompt(prompt.chat) == prompt.chat_text
        except Rejected:
            return False

    def _prompts(self, is_past_limit: Callable[[str], bool]) -> Iterator[tuple[int, Prompt]]:
        turns = [index for index, message in enumerate(self.messages) if message.trained]
        while turns and not self._has_prompt(turns[0]):
            self.laid.notices.add(Notice.OPENING)
            turns.pop(0)
        if not turns:
            raise Dropped("no prompt before the assistant's turn")
        yield turns[0], (prompt := self.prompts.at(turns[0]))
        for stretch in in_stretches(turns):
            if stretch[0] != turns[0] and is_past_limit(prompt.text):
                # The last turn tells how long the dialogue is.
                self.laid.skipped, self.checked = len(turns) - turns.index(stretch[0]) - 2, turns[-1]
                yield turns[-1], self.prompts.at(turns[-1])
                return
            for index, prompt in zip(stretch[1:], self.prompts.following(prompt, stretch), strict=True):  # noqa: B020
                yield index, prompt

    def _has_prompt(self, index: int) -> bool:
        if any(message.role == "user" for message in self.messages[:index]):
            return True
        try:
            opening = self.messages[:index]
            return bool(opening) and all(end_of(each.content, self.prompts.at(index).text) for each in opening)
        except Rejected:  # many templates want a user's message first
            return False

    def _check_context(self, turn: int, prompt: Prompt, context: str) -> None:
        """Each untrained message has to be in the prompt of the next trained turn."""
        for index in range(self.checked, turn):
            message = self.messages[index]
            if any(end_of_call(call, context) is None for call in message.calls):
                raise Dropped(_NO_CALLS)
            if message.reasoning and end_of(message.reasoning, context) is None:
                self.laid.notices.add(Notice.REASONING_UNSEEN)
            said = max(message.content.split(MARKER), key=len).strip()  # the encoder counts the images
            is_there = end_of(said, context) is not None
            # A few letters may be there by chance.
            if not said or (is_there and (len(said) > 20 or (message.role == "user" and index == turn - 1))):
                continue
            if self._is_shown(index, turn, prompt):
                self.laid.notices.update([] if is_there else [Notice.SHORTENED])
            elif message.calls:
                self.laid.notices.add(Notice.BESIDE_CALL)
            elif message.role == "tool":
                raise Dropped("the result of a tool call, which the template leaves out")
            else:
                raise left_out(index, message)

    def _is_shown(self, index: int, turn: int, prompt: Prompt) -> bool:
        chat, at = prompt.chat, len(prompt.chat) - (turn - index)
        stand_in = self.form.message(replace(self.messages[index].without_reasoning(), content=RESULT, media=()), index)
        return RESULT in self.template.prompt([*chat[:at], chat[at] | stand_in, *chat[at + 1 :]], self.tools)

    def _target(self, index: int, prompt: Prompt) -> tuple[str, str]:
        message, notices = self.messages[index], self.laid.notices
        if typed := next((stop for stop in self.endings.stops if message.content.rstrip().endswith(stop)), None):
            message = replace(
                message, content=message.content.rstrip().removesuffix(typed)
            )  # the template adds its own
        if not self.form.arguments_as_text and any(_is_not_json(call) for call in message.calls):
            raise Dropped("a tool call whose arguments are not a JSON object")
        target = Target(self.template, self.form, self.tools, prompt, index, notices)
        text = target.text(message)

        thought = end_of(message.reasoning, text) if message.reasoning else 0
        said, calls = end_of(message.content, text, thought or 0), list[int]()
        for call in message.calls:
            if (end := end_of_call(call, text, calls[-1] if calls else thought or 0)) is None:
                raise Dropped(_NO_CALLS)
            calls.append(end)
        if thought is None:
            notices.add(Notice.REASONING_OFF)
        if said is None and (said := end_of(message.content, text)) is None:
            if not calls:
                raise Dropped("a response that the template does not write whole")
            notices.add(Notice.BESIDE_CALL)
        elif _is_in_its_calls(message) and ANSWERED not in target.text(replace(message, content=ANSWERED)):
            notices.add(Notice.BESIDE_CALL)
        words_end = max([said or 0, *calls])
        if self.endings.interrupts(text[:words_end], typed=repr(message)):
            raise Dropped("a turn that the template writes as several, at the first of which the model would stop")
        if _INDENT.match(message.content) and message.content.lstrip("\n")[:20].rstrip() not in text:
            notices.add(Notice.TRIMMED)

        text = self.endings.own_part(text, words_end)
        if found := self.endings.through_stop(text, words_end):
            after = text[len(found[0]) :] if self.after_end else ""
            return found[0] + after, found[1] + after
        text, stop, is_added = self.endings.without_stop(text, words_end, self._following(index, prompt))
        notices.update([Notice.END_ADDED] if is_added else [])
        return text, stop

    def _following(self, index: int, prompt: Prompt) -> str:
        """What the template writes behind this turn, once the dialogue goes on."""
        turn = replace(self.messages[index].without_reasoning(), trained=False)
        chat = [*prompt.chat, *self.form.write([turn, Message("tool", RESULT) if turn.calls else QUESTION])]
        finished = self.template.finished(chat[:-1], self.tools)
        try:
            going_on = self.template.prompt(chat, self.tools)
        except Rejected:
            return ""
        # Earlier text may be written otherwise now, so the place is found by what the turn ends with.
        last = finished.rstrip()[-min(len(turn.content.strip()) or 12, 12) :]
        before_next = going_on.rpartition(RESULT if turn.calls else QUESTION.content)[0]
        return before_next.rpartition(last)[2] if last in before_next else ""


def _is_in_its_calls(message: Message) -> bool:
    """Then its words in the text do not show that the template writes them."""
    return bool(message.calls and message.content.strip()) and end_of(message.content, repr(message.calls)) is not None


def _is_not_json(call: Call | dict[str, Any]) -> bool:
    return isinstance(call, Call) and not isinstance(call.arguments, dict)
