"""From labels as people write them to a classifier's classes."""

import json

import pytest

from support.commands import call, refused
from support.data_files import lines, save

SPELLED = ["positive", "Positive", "NEGATIVE", "negative", "N/A", "positive", " negative"]


@pytest.fixture
def job(world):
    def arguments(labels, *more):
        path = save("rows.jsonl", lines([{"text": f"Text {n}", "label": label} for n, label in enumerate(labels)]))
        return "data", *world.basics, f"data.path={path}", "objective=classify", "eval.size=0", *more

    return arguments


def classes(*arguments):
    return [json.loads(line)["label"] for line in call(*arguments, "--json").out.splitlines()]


def test_spellings_of_one_label_are_one_class_and_are_named(job):
    assert classes(*job(SPELLED)) == ["positive"] * 2 + ["negative"] * 2 + ["positive", "negative"]
    told = " ".join(call(*job(SPELLED)).out.split())
    assert "2 classes: negative (3), positive (3)" in told
    assert "'NEGATIVE' = 'negative', 'Positive' = 'positive'" in told
    assert "Dropped 1 row with no label but 'N/A'" in told


def test_listed_classes_are_taken_as_they_are_spelled(job):
    assert classes(*job(["a", "A", "n/a", "B"], "classify.labels=a,A,N/A,b")) == ["a", "A", "N/A", "b"]
    assert classes(*job(["None", "NA", "A-", "A", "-1", 1.0, "1.00"])) == ["None", "NA", "A-", "A", "-1", "1", "1"]


def test_scores_and_ids_are_not_classes_and_half_stars_are(job):
    scores = [round(n % 95 / 97, 3) for n in range(400)]
    assert classes(*job(scores)) == scores
    assert "most classes would have a single example" in refused(*job([f"id{n}" for n in range(30)]))
    assert len(set(classes(*job([n % 9 / 2 + 1 for n in range(40)])))) == 9
