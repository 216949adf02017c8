"""`objective=embed`, against sentence-transformers."""

import json
import math
from pathlib import Path

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from launcher.check import reference, tiny
from launcher.check.batch import run_together
from launcher.data.examples import Example, Tokens
from launcher.tasks.encoder.contrastive import gather_texts, scored
from launcher.tasks.encoder.pooling import pool

from support import encoders
from support.commands import call, curve, metrics, refused, write_only
from support.models import on, train_all
from support.sweep import sampled

PROMPTS = {"query": "Q: ", "document": "D: "}
CASES = {
    "alone": ("own", *on("single")),
    "fsdp": ("own", "train.steps=3", "train.decay_steps=6", *on("fsdp")),
    "decoder": ("llama", *on("single")),
    "zero3": ("own", *on("zero3")),
    "ddp": ("bert", *on("ddp")),
    "t5": ("t5", *on("single")),
    "streamed": ("own", "data.stream=true", "train.steps=2", "train.decay_steps=6", *on("fsdp")),
}
CHOSEN = sampled(list(CASES), ["fsdp"])


def triples(rows, mark):
    """No text is there twice."""
    names = {"anchor": "prompt", "positive": "response", "negative": "rejected"}
    return [{new: f"{row[old]} {mark}{at}{new[0]}" for new, old in names.items()} for at, row in enumerate(rows)]


@pytest.fixture(scope="module")
def runs(once, world):
    """The base `own` has prompts that are not pooled, two poolings and a dense layer."""

    def make(folder):
        encoders.save(folder / "t5", "t5", writes=True)
        stack = [
            modules.Transformer(str(encoders.save(folder / "bert", "bert"))),
            modules.Pooling(32, ("mean", "cls"), include_prompt=False),
            modules.Dense(64, 24),
        ]
        SentenceTransformer(modules=stack, prompts=PROMPTS, device="cpu").save(
            str(folder / "own"), create_model_card=False
        )
        (folder / "llama").symlink_to(world.model)
        data = tiny.write_jsonl(folder / "train.jsonl", triples(world.rows, "t"))
        held_out = tiny.write_jsonl(folder / "eval.jsonl", triples(tiny.rows(12, seed=1), "e"))
        job = [*world.arguments, "objective=embed", "method=full", f"data.path={data}", f"eval.path={held_out}"]
        train_all(
            folder / "runs",
            {name: [*job, f"model.name={folder / CASES[name][0]}", *CASES[name][1:]] for name in CHOSEN},
        )
        write_only("resume", folder / "runs/fsdp", "train.steps=6", *on("single"))
        run_together([folder / "runs/fsdp"])

    return once("embeddings", make)


def trained_by_sentence_transformers(base, rows, steps):
    model = SentenceTransformer(str(base), device="cpu").double().eval()  # its own rounding in fp32 grows to 1e-3
    model.tokenizer.padding_side = "right"
    loss = MultipleNegativesRankingLoss(model)

    def step_loss(index):
        columns = {"anchor": "query", "positive": "document", "negative": "document"}
        batch = reference.step_rows(rows, index)
        return loss(
            [
                model.preprocess([row[name] for row in batch], prompt=model.prompts[role])
                for name, role in columns.items()
            ],
            None,
        )

    return model, reference.train(model, step_loss, steps)


@pytest.mark.slow
@pytest.mark.parametrize("name", CHOSEN)
def test_the_curve_and_the_result_are_sentence_transformers(name, runs, world):
    """A micro-batch holds one or two texts, and a step has fifteen."""
    run, rows = runs / "runs" / name, triples(world.rows, "t")
    model, expected = trained_by_sentence_transformers(runs / CASES[name][0], rows, reference.STEPS)
    found = metrics(run)
    assert len(found) == (2 if name == "streamed" else 6)
    assert curve(found, "loss") == pytest.approx(curve(expected[: len(found)], "loss"), abs=1e-4)
    assert curve(found, "grad_norm") == pytest.approx(curve(expected[: len(found)], "grad_norm"), rel=1e-3)
    if name != "streamed":
        result, texts = SentenceTransformer(str(run / "model"), device="cpu"), ["red tea of seven", "a"]
        ours, theirs = (each.encode_query(texts, normalize_embeddings=True) for each in (result, model))
        assert ours == pytest.approx(theirs, abs=1e-3) and result.prompts == model.prompts


@pytest.mark.slow
def test_retrieval_is_scored_as_sentence_transformers_scores_it(runs):
    rows = [json.loads(line) for line in (runs / "eval.jsonl").read_text().splitlines()]
    corpus = {text: text for row in rows for text in (row["positive"], row["negative"])}
    queries, relevant = (
        {row["anchor"]: row["anchor"] for row in rows},
        {row["anchor"]: {row["positive"]} for row in rows},
    )
    theirs = InformationRetrievalEvaluator(queries, corpus, relevant)(
        SentenceTransformer(str(runs / "runs/fsdp/model"))
    )
    ours = metrics(runs / "runs/fsdp")[-1]
    for name in ("recall@1", "recall@10", "mrr@10", "ndcg@10"):
        assert ours["eval_" + name.replace("@", "_at_")] == pytest.approx(theirs[f"cosine_{name}"], abs=1e-5)
    assert 0 < ours["eval_recall_at_10"] < 1


@pytest.mark.parametrize("mode", modules.Pooling.POOLING_MODES)
def test_each_pooling_is_sentence_transformers(mode):
    hidden, real = torch.randn(2, 6, 4), torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    features = {"token_embeddings": hidden, "attention_mask": real, "prompt_length": 2}
    wanted = modules.Pooling(4, mode, include_prompt=False)(features)["sentence_embedding"]
    assert torch.allclose(pool([mode], hidden, real.bool() & (torch.arange(6) >= 2)), wanted, atol=1e-6)


def test_duplicates_are_never_each_others_negatives():
    def row(*texts):
        ids = torch.tensor(list(map(ord, texts)), dtype=torch.int32).numpy()
        return Example((Tokens(ids, ids > 0),), {"lengths": [1] * len(texts), "keys": ids.tolist()})

    # Two rows have one anchor, two have one positive, one is another turned round, and one has its positive twice.
    rows = [row("a", "x"), row("a", "y"), row("b", "x"), row("x", "a"), row("c", "z", "z", "n")]
    texts = gather_texts(rows)
    ((scores, _),) = scored(texts, torch.ones(len(texts.unique), 1), temperature=1.0)
    counted = [
        "".join(name if score > -math.inf else "." for name, score in zip("xyxazzn", own, strict=True))
        for own in scores
    ]
    assert counted == ["x...zzn", ".y..zzn", ".yxazzn", ".y.azzn", "xyxaz.n"] and len(texts.unique) == 7


def test_rows_as_other_tools_spell_them(world, tmp_path):
    base = encoders.save(tmp_path / "bert", "bert")
    job = ["data", *world.basics, f"model.name={base}", "objective=embed", "eval.size=0"]

    def tokens(name, content, *overrides):
        Path(name).write_text(content if isinstance(content, str) else json.dumps(content) + "\n")
        return call(*job, f"data.path={name}", *overrides, "--json").out

    wanted = tokens("a.jsonl", {"anchor": "q", "positive": "p", "negative_1": "m", "negative_2": "n"})
    assert list(json.loads(wanted))[::2] == [
        f"{each}_input_ids" for each in ("anchor", "positive", "negative_1", "negative_2")
    ]
    assert tokens("b.jsonl", {"query": "q", "pos": ["p"], "neg": ["m", "", "n"]}) == wanted
    assert tokens("c.csv", "Question;Answer;Negatives\nq;p;\"['m', 'n']\"\n") == wanted
    named = ["data.anchor_field=x", "data.positive_field=y.text", "data.negative_field=z.text"]
    assert tokens("d.jsonl", {"x": "q", "y": [{"text": "p"}], "z": [{"text": "m"}, {"text": "n"}]}, *named) == wanted
    assert "needs an anchor and a positive" in refused(*job)
    assert "dropout would make the two differ" in refused(*job, "model.dropout=true")
