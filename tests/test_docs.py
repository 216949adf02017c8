"""The docs name only tests, keys, findings and pages that exist."""

import re
from pathlib import Path

import pytest

from launcher.spec.keys import all_keys, keys_under

from support.commands import ROOT, plan
from support.doctor import FAILURE_LOGS, RULE_FILES

PAGES = [page for folder in ("", "docs", "benchmarks", "tests") for page in sorted((ROOT / folder).glob("*.md"))]


def sources(pattern):
    return "".join(path.read_text(encoding="utf-8") for path in ROOT.glob(pattern))


def test_each_failure_mode_has_a_test_that_exists():
    tables = sources("tests/README.md").partition("# Known failures")[2]
    rows = [line for line in tables.splitlines() if re.match(r"\| (?!failure|---)", line)]
    tests = set(re.findall(r"def (test_\w+)", sources("tests/test_*.py")))
    assert len(rows) > 40
    assert [row for row in rows if row.split("`")[-2] not in tests] == []


def test_the_doctors_page_names_only_ids_that_exist():
    named = set(re.findall(r"[`\"]([a-z0-9]+(?:-[a-z0-9]+)+)[`\"]", sources("docs/doctor.md")))
    assert named
    assert named - FAILURE_LOGS.keys() - RULE_FILES.keys() == set()


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_keys(page):
    text = page.read_text(encoding="utf-8")
    assert [link for link in re.findall(r"\]\((?!https:)([\w/.-]+)", text) if not (page.parent / link).exists()] == []
    sections = re.findall(r"\]\((?!https:)([\w/.-]*)#([\w-]+)", text)
    assert [name for file, name in sections if name not in anchors(page.parent / (file or page.name))] == []
    named = re.findall(r"`((?:train|data|eval|memory|lora|checkpoint|speed|hardware)\.[a-z_.]+)[`=]", text)
    files = {"train.py", "memory.json", "speed.json", "checkpoint.json"}
    assert [key for key in named if key not in all_keys() and not keys_under(key) and key not in files] == []


def test_the_guides_task_plans():
    Path("task.py").write_text(sources("docs/own-task.md").split("```python")[1].split("```")[0])
    planned = plan("task.target=task.py:Regression", "task.args.width=128", "hardware=2cpu", "strategy=fsdp")
    assert (planned["model"]["blocks"], planned["warnings"]) == (4, [])
