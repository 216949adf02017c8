"""Every entry of the catalogue and every rule has a fixture, for which `launch doctor` reports it."""

import inspect
import re
import traceback
from pathlib import Path

import pytest

from launcher import doctor as package
from launcher.doctor.finding import Finding
from launcher.failures import device_memory
from launcher.failures.catalogue import CAUSES, classify_line, is_warning

from support.doctor import FAILURE_LOGS, RULE_FILES, examined, reported_ids


@pytest.mark.parametrize("name", FAILURE_LOGS)
def test_each_log_gets_its_own_entry(name):
    for log in FAILURE_LOGS[name]:
        (finding,) = [each for each in examined(a_log=f"{log}\n") if each["id"] != "ends-in-silence"]
        assert (finding["id"], finding["severity"]) == (name, "warning" if is_warning(log) else "error"), log


def alternatives(pattern):
    """The parts between the `|` that lie in no group."""
    parts, depth = [""], 0
    for token in re.findall(r"\\.|\[(?:\\.|[^\]])*\]|.", pattern):
        depth += {"(": 1, ")": -1}.get(token, 0)
        if token == "|" and depth == 0:
            parts.append("")
        else:
            parts[-1] += token
    return parts


def test_each_wording_of_each_entry_has_a_log():
    assert alternatives(r"a(b|c)|[|(]\||d") == ["a(b|c)", r"[|(]\|", "d"]
    assert FAILURE_LOGS.keys() == {each.id for each in CAUSES} | set(device_memory.KINDS)
    missing = []
    for cause in CAUSES:
        lines = [line for log in FAILURE_LOGS[cause.id] for line in log.splitlines()]
        own = [line for line in lines if classify_line(line) is cause]  # and not an earlier entry with the same id
        missing += [each for each in alternatives(cause.pattern) if not any(re.search(each, line) for line in own)]
    assert missing == []


def test_each_rule_has_files_that_get_it(monkeypatch):
    """A rule is a call that makes a finding, since several may share an id. The machine's have a test of their own."""
    reached, initialise = {}, Finding.__init__

    def recording(finding, *arguments, **named):
        initialise(finding, *arguments, **named)
        callers = {
            (Path(frame.f_code.co_filename).name, line) for frame, line in traceback.walk_stack(inspect.currentframe())
        }
        reached.setdefault(finding.id, set()).update(callers)

    monkeypatch.setattr(Finding, "__init__", recording)
    monkeypatch.setattr("launcher.doctor.log_lines.MOST_READ", 2)
    by_own_fixture = set()
    for name, cases in RULE_FILES.items():
        for files in cases:
            reached.clear()
            assert name in {each["id"] for each in examined(**files)}, files
            by_own_fixture |= {(name, *caller) for caller in reached[name]}
    sources = [path for path in Path(package.__file__).parent.glob("*.py") if path.name != "machine.py"]
    rules = [(name, path.name, line) for path in sources for name, line in reported_ids(path)]
    assert {name for name, _, _ in rules} == RULE_FILES.keys()
    assert [rule for rule in rules if rule not in by_own_fixture] == []
