"""Running `launch doctor`, and reading its findings."""

import ast
import json
from pathlib import Path

import yaml

from support.commands import ROOT, call

FAILURE_LOGS = yaml.safe_load((ROOT / "tests/fixtures/failures.yaml").read_text(encoding="utf-8"))
RULE_FILES = yaml.safe_load((ROOT / "tests/fixtures/rules.yaml").read_text(encoding="utf-8"))
_MAKERS = ("finding", ".error", ".warning", ".note")


def doctor(*paths):
    result = call("doctor", *paths, "--json", expect=None)
    findings = json.loads(result.out)
    assert result.code == int(any(each["severity"] == "error" for each in findings))
    assert all(list(each) == ["id", "severity", "file", "line", "message", "fix"] for each in findings)
    return findings


def faults(findings):
    return {f"{each['severity'][0].upper()}:{each['id']}" for each in findings if each["severity"] != "note"}


def examined(**files):
    """Names are given with `_` for the last dot."""
    paths = [Path(".".join(name.rsplit("_", 1))) for name in files]
    for path, content in zip(paths, files.values(), strict=True):
        path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1), encoding="utf-8")
    return doctor(*paths)


def raised(error, *frames):
    """Each frame is a file, a function and a line of code, under the script's own."""
    lines = ["Traceback (most recent call last):"]
    for file, function, code in [("/w/train.py", "<module>", "main()"), *frames]:
        lines += [f'  File "{file}", line 7, in {function}', f"    {code}"]
    return "\n".join([*lines, error, ""])


def reported_ids(source):
    """The id and the line of each call in a source file that makes a finding."""
    for node in ast.walk(ast.parse(source.read_text(encoding="utf-8"))):
        is_a_finding = isinstance(node, ast.Call) and ast.unparse(node.func).lower().endswith(_MAKERS)
        if is_a_finding and node.args and isinstance(node.args[0], ast.Constant):
            yield node.args[0].value, node.func.end_lineno
