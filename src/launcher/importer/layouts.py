"""The dialogue layouts that other tools know by name, as chat templates of our own."""

import json
from dataclasses import dataclass, replace

Around = tuple[str, str]
"""What goes before a message, and what behind it."""


@dataclass(frozen=True)
class Layout:
    """It has no form for tool calls, and refuses a row with one: each tool writes those in its own way."""

    system: Around
    user: Around
    assistant: Around
    end_token: str | None = None
    """None where it is the tokenizer's EOS, which is then written behind each answer."""
    starts_with_bos: bool = False
    default_system: str = ""
    system_opens_user_turn: bool = False
    trims: bool = False
    empty_reasoning: str = ""
    """Goes before each answer that has no reasoning."""

    @property
    def has_text_after_end(self) -> bool:
        return bool(self.end_token) and not self.assistant[1].endswith(self.end_token or "")

    def template(self) -> str:
        text = "m.content | trim" if self.trims else "m.content"
        has_system = "messages[0].role == 'system'"
        opening = f"({_quoted(self.system[0])} + {text.replace('m.', 'messages[0].')} + {_quoted(self.system[1])})"
        default = self.default_system and self.system[0] + self.default_system + self.system[1]
        system = f"({opening} if {has_system} else {_quoted(default)})"
        before_text = f" + ({system} if loop.first else '')" if self.system_opens_user_turn else ""
        question = f"{_quoted(self.user[0])}{before_text} + {text} + {_quoted(self.user[1])}"
        reasoning = f" + ('' if '</think>' in m.content else {_quoted(self.empty_reasoning)})"
        answer = _quoted(self.assistant[0]) + (reasoning if self.empty_reasoning else "")
        ending = _quoted(self.assistant[1]) if self.end_token else f"eos_token + {_quoted(self.assistant[1])}"
        parts = [
            "{{ bos_token or '' }}" if self.starts_with_bos else "",
            "" if self.system_opens_user_turn else f"{{{{ {system} }}}}",
            f"{{% for m in messages[1 if {has_system} else 0:] %}}",
            "{% if tools or m.tool_calls or m.role not in ('user', 'assistant') %}",
            "{{ raise_exception('this layout has a form only for users and answers, after one system prompt') }}",
            f"{{% elif m.role == 'user' %}}{{{{ {question} }}}}",
            f"{{% else %}}{{{{ {answer} + {text} + {ending} }}}}{{% endif %}}{{% endfor %}}",
            f"{{{{ {_quoted(self.assistant[0])} if add_generation_prompt }}}}",
        ]
        return "".join(parts)


def _quoted(text: str) -> str:
    """As a string in Jinja."""
    return "'" + json.dumps(text, ensure_ascii=False)[1:-1].replace("'", "\\'") + "'"


def _by_role(
    header: str, end_token: str, after: str = "", roles: tuple[str, ...] = ("system", "user", "assistant")
) -> Layout:
    system, user, answer = ((header.format(role), end_token + after) for role in roles)
    return Layout(system, user, answer, end_token)


CHATML = _by_role("<|im_start|>{}\n", "<|im_end|>", "\n")
QWEN_2 = replace(CHATML, default_system="You are Qwen, created by Alibaba Cloud. You are a helpful assistant.")
QWEN_3 = replace(CHATML, empty_reasoning="<think>\n\n</think>\n\n")
LLAMA_3 = replace(_by_role("<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>"), starts_with_bos=True)
PHI_3 = _by_role("<|{}|>\n", "<|end|>", "\n")
GEMMA = replace(
    _by_role("<start_of_turn>{}\n", "<end_of_turn>", "\n", roles=("system", "user", "model")),
    system=("", "\n\n"),
    system_opens_user_turn=True,
    starts_with_bos=True,
)
DEEPSEEK_3 = Layout(("", ""), ("<｜User｜>", ""), ("<｜Assistant｜>", ""), starts_with_bos=True)
GEMMA_4 = replace(_by_role("<|turn>{}\n", "<turn|>", "\n", roles=("system", "user", "model")), starts_with_bos=True)
COHERE = replace(
    _by_role("<|START_OF_TURN_TOKEN|><|{}_TOKEN|>", "<|END_OF_TURN_TOKEN|>", roles=("SYSTEM", "USER", "CHATBOT")),
    starts_with_bos=True,
)


def alpaca_variant(system: Around, user: Around, before_input: str, after_input: str) -> str:
    """Alpaca's sentences in another frame, for one exchange. Without an input, `user` closes the prompt."""
    task = "'Below is an instruction that describes a task'"
    task += " + (', paired with an input that provides further context' if parts[1:] else '')"
    task += " + '. Write a response that appropriately completes the request.'"
    closing = f"({_quoted(before_input)} + parts[1] + {_quoted(after_input)} if parts[1:] else {_quoted(user[1])})"
    return (
        "{% if messages[0].role != 'user' or messages[2:] %}{{ raise_exception('this layout has one exchange') }}"
        "{% endif %}{% set parts = messages[0].content.split('\\n\\n### Input:\\n', 1) %}{{- bos_token }}"
        f"{{{{ {_quoted(system[0])} + {task} + {_quoted(system[1] + user[0])} + parts[0] + {closing} }}}}"
        "{{ messages[1].content + eos_token if messages[1:] }}"
    )


NOTE = "model.chat_template is the layout {}, with no form for tool calls. Without it, the tokenizer's own is used."
