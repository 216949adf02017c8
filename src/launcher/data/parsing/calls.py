"""A tool call, however its name and arguments are spelled."""

import json
from typing import Any

from launcher.data.dialogue import Call
from launcher.data.parsing.fields import is_empty, quoted, structure, text, without_nulls
from launcher.data.rows import Dropped, Row
from launcher.data.tally import Remarks

_ARGUMENTS = ("arguments", "parameters", "input", "args", "params")
_BOOKKEEPING = ("id", "call_id", "index", "type", "function", "name")


def read_call(call: Any, row: Row, remarks: Remarks) -> Call | dict[str, Any]:
    if not isinstance(call := structure(call), dict):
        raise Dropped("a tool call that is not a JSON object")
    function = call.get("function")
    inner = function if isinstance(function, dict) else {"name": function}
    fields = {name: value for each in (call, inner) for name, value in each.items() if value is not None}
    if not isinstance(name := fields.get("name"), str):
        text(json.dumps(call, ensure_ascii=False, default=str), row, "tool_calls")
        return call

    given = [key for key in _ARGUMENTS if key in fields]
    holder = next((key for key in given if not is_empty(fields[key])), None)
    others = [key for key, value in fields.items() if key not in (*_BOOKKEEPING, holder) and not is_empty(value)]
    if others and not given:
        raise Dropped(f"a tool call that has {quoted(others)}, and no arguments")
    remarks.unused_fields.update(f"tool_calls.{key}" for key in others)

    saved = fields[holder] if holder else None
    saved = without_nulls(saved) if row.typed else saved
    arguments = {} if is_empty(saved) else saved
    for _ in range(2):  # some logs encode them twice
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            break
    text(json.dumps([name, arguments], ensure_ascii=False, default=str), row, "tool_calls")
    return Call(name, arguments, call.get("id"), saved)
