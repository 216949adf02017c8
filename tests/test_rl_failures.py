"""The ways in which people lose days to RL. `tests/README.md` lists which test rules out which."""

import json
import math
import re
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, GenerationConfig

from launcher.check import rl_reference, tiny
from launcher.check.batch import run_together
from launcher.data.batch import collate
from launcher.data.examples import Example, Tokens
from launcher.errors import Refusal
from launcher.rewards.client import UserCode
from launcher.rewards.messages import Group, Problem
from launcher.spec.compose import compose
from launcher.tasks.causal_lm.model import LanguageModel

from support.commands import call, curve, execute, launch, metrics, plan, refused, write_only
from support.rl import REWARDS, job, planned, rollouts

H100 = ["recipe=grpo_gsm8k", "hardware=1gpu", "hardware.gpu_model=h100_80gb"]


def notes(run):
    return " ".join(json.loads(line)["text"] for line in Path(run, "events.jsonl").read_text().splitlines())


@pytest.mark.slow
@pytest.mark.sweep
def test_a_run_that_can_learn_nothing_says_why_early(world):
    flat = [f"rl.reward={REWARDS}:constant", "train.steps=3"]
    run_together([planned(world, "cut", *flat, "rl.max_tokens=2"), planned(world, "flat", *flat, "rl.max_tokens=300")])
    assert "of the rollouts are cut off, at rl.max_tokens=2. Raise that" in notes("cut")
    assert "It has been so for 3 steps, at a mean reward of 1" in notes("flat")
    assert notes("flat").count("Nothing is learned") == 1
    assert curve(Path("flat"), "no_advantage", "grad_norm") == [1, 0] * 3


@pytest.mark.slow
@pytest.mark.sweep
def test_groups_with_equal_rewards_are_replaced_and_still_count_when_not(world):
    tiny.write_jsonl(Path("rows.jsonl"), [row | {"flat": at % 2} for at, row in enumerate(world.rows)])
    settings = ["data.path=rows.jsonl", f"rl.reward={REWARDS}:sometimes", "method=full"]
    run_together([planned(world, "kept", *settings), planned(world, "replaced", *settings, "rl.resample=8")])
    assert curve(Path("kept"), "no_advantage")[:2] == [0.4, 0.6]
    assert set(curve(Path("replaced"), "no_advantage")) == {0}
    assert metrics("replaced")[0]["reward"] == metrics("kept")[0]["reward"]
    for run in map(Path, ("kept", "replaced")):
        assert curve(run) == pytest.approx(curve(rl_reference.replay(world.model, run)), abs=1e-4)


@pytest.mark.slow
def test_a_models_own_sampling_settings_and_repeats_do_not_bias_the_gradient(world):
    """With one token at a low temperature, most rollouts of a group are the same."""
    narrow = tiny.save_model(Path("narrow").absolute(), initializer_range=1.0)
    GenerationConfig(do_sample=True, top_k=1, top_p=0.1, repetition_penalty=5.0, eos_token_id=2).save_pretrained(narrow)
    run_together([planned(world, "run", f"model.name={narrow}", "method=full", "rl.max_tokens=1")])
    first_step = rollouts("run")[:20]
    assert 5 < len(set(map(str, first_step))) < 18
    assert max(curve(Path("run"), "logprob_gap")) < 1e-4
    assert curve(Path("run")) == pytest.approx(curve(rl_reference.replay(narrow, Path("run"))), rel=1e-3, abs=1e-4)


STALE = """
from launcher.check.batch import _work
from launcher.train.strategies.base import Strategy

first = {}
Strategy.whole = lambda self, parameter: first.setdefault(id(parameter), parameter.detach().clone())
_work("0", "run")
"""


@pytest.mark.slow
def test_a_sampler_with_stale_weights_stops_the_run_before_its_gradient_is_applied(world):
    planned(world, "run", "method=full", "train.lr=0.05")
    Path("stale.py").write_text(STALE)
    execute(sys.executable, "stale.py")
    error = Path("run/error.txt").read_text()
    assert "in step 2, the sampler disagrees with the trainer" in error
    assert "Step 1 is saved" in error
    Path("run/error.txt").unlink()
    run_together([Path("run"), planned(world, "sound", "method=full", "train.lr=0.05")])
    assert curve(Path("run")) == curve(Path("sound"))


HANGING = """
class LLM:
    def __init__(self, **options): ...
    def collective_rpc(self, *arguments, **options): time.sleep(1000)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "told"),
    [
        ("raise TypeError('unexpected keyword')", "vLLM, as it started, raised TypeError: unexpected keyword"),
        (HANGING, "vLLM, as it took its weights, gave no answer in"),
    ],
    ids=["breaks", "hangs"],
)
def test_a_vllm_that_breaks_or_hangs_is_named_and_shares_nothing_with_the_trainer(world, code, told):
    execute(sys.executable, "-m", "venv", "--without-pip", "env")
    module = next(Path("env").glob("lib/*/site-packages")) / "vllm.py"
    module.write_text(f"import sys, time\nassert 'torch' not in sys.modules\n{code}")
    settings = ["method=full", "rl.engine=vllm", "hardware.vllm=env", "hardware.hang_timeout=5s"]
    said = " ".join(launch(*job(world, *settings), expect=1).text.split())
    assert told in said
    assert "rl.engine=builtin" in said


@pytest.mark.slow
def test_a_reward_that_fails_is_named_with_its_row_and_nothing_is_lost(world):
    tiny.write_jsonl(Path("rows.jsonl"), [row | {"fault": "raise" * (at == 10)} for at, row in enumerate(world.rows)])
    settings = ["data.path=rows.jsonl", f"rl.reward={REWARDS}:faulty", "hardware=2cpu", "strategy=fsdp"]
    said = " ".join(launch(*job(world, *settings), "output_dir=run", expect=1).text.split())
    assert f"the reward faulty, on {Path('rows.jsonl').absolute()}, line 11, raised KeyError: 'no such mark'" in said
    assert "rewards.py, line " in said
    assert "Step 2 is saved" in said
    Path("mended").touch()
    write_only("resume", "run")
    run_together([Path("run")])
    assert curve(Path("run")) == pytest.approx(curve(rl_reference.replay(world.model, Path("run"), {})), abs=1e-4)


@pytest.mark.parametrize(
    ("function", "fault", "told"),
    [
        ("faulty", "nan", "returned nan"),
        ("faulty", "short", "returned 1 values for 2 rollouts"),
        ("faulty", "crash", "ended its process, with code -9"),
        ("faulty", "hang", "gave no answer in"),
        ("never", "", "gave no answer in 0.2 s"),
    ],
)
def test_each_way_that_a_reward_misbehaves(world, function, fault, told):
    spec = compose(job(world, f"rl.reward={REWARDS}:{function}", "rl.timeout_seconds=0.2"))
    problem = Problem("rows.jsonl, line 7", [{"role": "user", "content": "?"}], True, None, {"fault": fault})
    group = Group(0, problem, [[{"role": "assistant", "content": "!"}]] * 2, [[5], [6]])
    with closing(UserCode(spec)) as code, pytest.raises(Refusal) as caught:
        code.call("score", [group], 3, 6)
    assert caught.value.problem.startswith(f"the reward {function}, on rows.jsonl, line 7, {told}")
    assert code.child.process.poll() is not None


@pytest.mark.parametrize(
    ("setting", "told"),
    [
        (f"rl.reward={REWARDS}:by_length", "line 1, raised ZeroDivisionError.*on an empty one"),
        (f"rl.reward={REWARDS}:needs_answer", "takes an argument 'solution', and no row has"),
        (f"rl.reward={REWARDS}:missing", "cannot load .*AttributeError"),
        ("rl.reward=exact data.ignore_fields=response", "needs an expected answer"),
        ("rl.reward=pattern rl.pattern=(", "not a regular expression"),
        ("rl.reward=exacct", "takes exact, pattern, file.py:function or a reward model"),
        ("rl.reward=MODEL", "has no head that gives a score"),
        ("~rl.reward", "nothing says what a good rollout is"),
        ("rl.reward_weights=1,2", "has 1 entries, and rl.reward_weights 2"),
        (f"rl.tools={REWARDS}:undocumented", "needs type hints, and a docstring"),
        ("lora.dropout=0.1", "would not be the sampler's"),
        ("~train.global_batch_size train.global_batch_tokens=99", "which counts prompts"),
        ("rl.top_p=0.9", "rl.top_p"),
        ("rl.engine=vllm hardware.vllm=.", "is not a Python environment that has vLLM"),
        ("teacher=MODEL", "nothing would use it"),
        ("objective=distill ~rl.reward ~rl.group_size ~rl.max_tokens", "whom the student learns from"),
        ("objective=distill teacher=MODEL distill.on_policy=1", "rl.reward would have no effect"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weights_load(world, setting, told):
    said = refused("prepare", *job(world), *setting.replace("MODEL", str(world.model)).split())
    assert re.search(told, " ".join(said.split()))


def test_a_ratio_cannot_overflow(world):
    objective, model = (
        compose(job(world, "kl.beta=0.1")).chosen_objective,
        AutoModelForCausalLM.from_pretrained(world.model),
    )
    sequence = Tokens(torch.arange(3, 9, dtype=torch.int32).numpy(), (torch.arange(6) > 3).numpy())
    fields = {"advantages": [-1.0], "weights": [1.0], "sampled_logprobs": [-math.inf, -500.0]}
    batch = objective.collate([Example((sequence,), fields)], lambda sequences: collate(sequences, packed=False))
    loss = objective.loss(LanguageModel(model, model, packed=False, chunked=True), batch)["loss"]
    loss.backward()
    assert all(each.isfinite().all() for each in (loss, *(each.grad for each in model.parameters())))


def test_long_completions_are_planned_onto_one_h100_with_no_full_logits_and_no_key_for_the_split():
    found = plan(*H100, "rl.max_tokens=8192")
    (rank,), sampling = found["ranks"], found["sampling"]
    assert rank["peak_bytes"] + rank["headroom_bytes"] <= rank["capacity_bytes"]
    assert found["chunked_loss"]
    # 32 layers keep a key and a value of 8 heads of 128, in 2 bytes.
    assert sampling["cache_bytes"] == sampling["cache_tokens"] * 32 * 2 * 8 * 128 * 2
    assert sampling["cache_tokens"] >= sampling["at_once"] * (8192 + 384)
    assert 8 <= sampling["at_once"] < 128
    assert 0 < sampling["seconds"] < found["step_seconds"]
    assert found["spec"]["train"]["lr"] == 1e-5
    said = refused("plan", *H100, "hardware.gpu_model=rtx_4090", "rl.max_tokens=120000")
    assert "GPU 0 (RTX 4090) has 23.6 GiB" in said
    assert "up to rl.max_tokens=120,000 more" in said


def test_the_plan_says_what_breaks_one_result_and_what_rate_is_too_low():
    found = plan(*H100, "hardware.vllm=/somewhere", "train.lr=1e-6")
    assert found["sampling"]["engine"] == "vllm"
    assert any("vLLM" in each for each in found["variations"])
    assert any("suits full tuning" in each for each in found["warnings"])
    assert plan("recipe=grpo_sums", "hardware=cpu")["variations"] == []
    assert compose(["recipe=grpo_gsm8k", "method=full"]).train.lr == 1e-6


def test_an_engine_that_cannot_serve_the_model_is_refused(world):
    hybrid = tiny.save_model(Path("hybrid").absolute(), "lfm2", layer_types=["conv", "full_attention"])
    assert "continuous batching cannot sample from lfm2" in refused("plan", *job(world, f"model.name={hybrid}"))
    capped = tiny.save_model(Path("capped").absolute(), "gemma2")  # the engine's attention drops the soft cap
    assert "its probabilities are not the model's own" in refused("plan", *job(world, f"model.name={capped}"))
    assert "hardware.vllm names no environment" in refused("plan", *job(world, "rl.engine=vllm"))


@pytest.mark.slow
def test_a_reward_model_and_an_adapter_that_we_trained_are_named_by_their_runs(world):
    from peft import PeftModel

    short = [*world.arguments, "hardware=cpu", "train.steps=2"]
    write_only(*short, "objective=reward", "output_dir=judge")
    write_only(*short, "output_dir=sft")
    run_together([Path("judge"), Path("sft")])
    run_together([planned(world, "run", "model.name=sft", "rl.reward=judge", "kl.beta=0.1", "train.steps=2")])
    assert "The run begins at what stock libraries give" in notes("run")
    base = AutoModelForSequenceClassification.from_pretrained(world.model, num_labels=1)
    judge, tokenizer = PeftModel.from_pretrained(base, "judge/model").eval(), tiny.tokenizer()
    for line in rl_reference.logged_steps(Path("run"))[0]:
        ids = torch.tensor([tokenizer(f"{line['prompt']}\n{line['completion']}</s>")["input_ids"]])
        assert line["rewards"]["judge"] == pytest.approx(judge(ids).logits.item(), abs=1e-4)


@pytest.mark.slow
@pytest.mark.sweep
def test_rehearsals_of_the_shipped_recipes():
    for recipe in ("grpo_gsm8k", "distill_llama1b"):
        assert "The rehearsal passed" in call("rehearse", f"recipe={recipe}", "hardware=2gpu").out
