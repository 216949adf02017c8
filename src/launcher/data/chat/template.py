"""Running a chat template, within limits."""

import re
from datetime import datetime
from functools import cache, cached_property
from typing import Any

from jinja2 import Environment, TemplateError, TemplateSyntaxError, meta

from launcher.data.rows import LARGEST_ROW
from launcher.errors import Refusal, first_line
from launcher.limits import OverLimit, limited

Chat = list[dict[str, Any]]
"""Messages in the form that the template takes."""

OTHER_TEMPLATE = "Mend the template, or choose another with model.chat_template."
_FIXED_DATE = datetime(2025, 1, 1)
_LONGEST_TEXT = 2 * LARGEST_ROW
_SUPPLIED = {"messages", "tools", "documents", "add_generation_prompt", "raise_exception", "strftime_now"}


class Rejected(Exception):
    """The template failed on these messages. It may do for others."""


class Unusable(Refusal):
    """No row could mend it."""


@cache
def with_fixed_date(source: str) -> str:
    """Some templates print today's date, which would change the tokens from one day to the next."""
    # The function cannot be overridden by a variable: transformers turns callables into text.
    return re.sub(r"""\bstrftime_now\(\s*("[^"]*"|'[^']*')\s*\)""", lambda at: _FIXED_DATE.strftime(at[1]), source)


class Template:
    """A tokenizer's chat template with the recipe's variables. It raises `Rejected` for what it will not render."""

    def __init__(self, tokenizer: Any, arguments: dict[str, Any]) -> None:
        self.tokenizer, self.arguments = tokenizer, arguments

    def prompt(self, chat: Chat, tools: Any = None) -> str:
        """The text that the model is given at inference, to write the next turn."""
        return self._render(chat, tools, add_generation_prompt=True)

    def finished(self, chat: Chat, tools: Any = None) -> str:
        return self._render(chat, tools, add_generation_prompt=False)

    def _render(self, chat: Chat, tools: Any, add_generation_prompt: bool) -> str:
        # transformers removes a content of null, and some templates write a call only where they find one.
        has_nulls = any(message.get("content", "") is None for message in chat)
        opening, given = ("{% set messages = with_nulls %}\n", {"with_nulls": chat}) if has_nulls else ("", {})
        try:
            with limited():
                text: str = self.tokenizer.apply_chat_template(
                    chat,
                    chat_template=opening + with_fixed_date(self.tokenizer.get_chat_template(tools=tools)),
                    tokenize=False,
                    **{"tools": tools, **given, **self.arguments, "add_generation_prompt": add_generation_prompt},
                )
            if len(text) > _LONGEST_TEXT:
                raise OverLimit(f"more than {_LONGEST_TEXT:,} characters")
        except OverLimit as error:
            raise Unusable(f"the chat template takes {error} for one dialogue.", OTHER_TEMPLATE) from None
        except TemplateSyntaxError as error:
            problem = f"the chat template is not valid Jinja, on its line {error.lineno}: {first_line(error)}"
            raise Unusable(problem, OTHER_TEMPLATE) from None
        except Exception as error:  # a template is a program, and can fail in any way that one can
            said = first_line(error)
            raise Rejected(said if isinstance(error, TemplateError) else f"{type(error).__name__}: {said}") from None
        return text

    @cached_property
    def unset_variables(self) -> list[str]:
        """Those that it reads, and that nothing gives it."""
        chosen = self.tokenizer.chat_template
        source = "".join(chosen.values()) if isinstance(chosen, dict) else chosen
        source = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", source)  # a tag of transformers' own
        try:
            read = meta.find_undeclared_variables(Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source))
        except (TemplateError, RecursionError):
            return []
        assigned = set(re.findall(r"\{%-?\s*(?:set|macro)\s+(\w+)", source)) - set(
            re.findall(r"(\w+) is (?:not |un)?defined", source)
        )
        return sorted(read - assigned - _SUPPLIED - set(self.arguments) - set(self.tokenizer.special_tokens_map))
