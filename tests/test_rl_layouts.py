"""GRPO gives one result on any hardware, and it is plain PyTorch's."""

import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from launcher.check import reference, rl_reference, tiny
from launcher.check.batch import run_together
from launcher.rl.drawing import draw

from support.commands import call, curve, execute, launch, metrics, read_json
from support.rl import REWARDS, job, planned, rollouts
from support.sweep import IS_SWEEP

pytestmark = pytest.mark.slow
TWO = "hardware=2cpu"
LAYOUTS = {
    "full": "method=full",
    "full-fsdp": f"method=full {TWO} strategy=fsdp",
    "lora": "method=lora",
    "lora-zero2": f"method=lora {TWO} strategy=zero2",
    "lora-saving": "method=lora memory.activation_checkpointing=true memory.tiled_mlp=true memory.micro_batch_tokens=1",
    "qlora": "method=qlora",
}
if IS_SWEEP:
    LAYOUTS |= {
        "full-zero3": f"method=full {TWO} strategy=zero3",
        "full-context": f"method=full {TWO} strategy=ddp parallel.context=2",
        "full-plain": "method=full memory.packing=false memory.chunked_loss=false",
        "qlora-fsdp": f"method=qlora {TWO} strategy=fsdp",
        "full-zero1": f"method=full {TWO} strategy=zero1",
        "full-hsdp": "method=full hardware.devices_per_node=4 strategy=hsdp",
        "full-offload": f"method=full {TWO} strategy=fsdp offload=all",
        "lora-ddp": f"method=lora {TWO} strategy=ddp",
        "lora-zero3": f"method=lora {TWO} strategy=zero3 offload=all",
        "qlora-zero3": f"method=qlora {TWO} strategy=zero3",
    }


@pytest.fixture(scope="module")
def runs(once, world):
    def make(folder):
        run_together([planned(world, folder / name, *setting.split()) for name, setting in LAYOUTS.items()])

    return once("rl-layouts", make)


@pytest.mark.parametrize("name", [name for name in LAYOUTS if not name.startswith("qlora")])
def test_losses_and_gradients_are_plain_pytorchs(runs, world, name):
    expected = rl_reference.replay(world.model, runs / name, {} if name.startswith("lora") else None)
    assert curve(runs / name) == pytest.approx(curve(expected), abs=1e-4)
    assert min(curve(expected, "grad_norm")) > 0.01
    assert max(curve(runs / name, "logprob_gap")) < 1e-4


@pytest.mark.parametrize("name", [name for name in LAYOUTS if "-" in name])
def test_every_layout_samples_the_same_rollouts(runs, name):
    other = runs / name.partition("-")[0]
    assert rollouts(runs / name) == rollouts(other)
    if name.startswith("qlora"):  # the others are each compared with plain PyTorch
        assert curve(runs / name) == pytest.approx(curve(other), abs=1e-4)


def test_a_rollout_is_its_seeds_draw_from_the_stock_model(runs, world):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(world.model), AutoTokenizer.from_pretrained(world.model)
    first_step = rl_reference.logged_steps(runs / "full")[0]
    assert len({str(line["ids"]) for line in first_step}) == reference.BATCH * rl_reference.GROUP
    for index, line in enumerate(first_step):
        ids, made = tokenizer(line["prompt"] + "\n")["input_ids"], []
        while len(made) < rl_reference.TOKENS and tiny.EOS not in made:
            seed = (0, 1, 0, *divmod(index, rl_reference.GROUP), len(ids + made))
            made.append(int(draw(model(torch.tensor([ids + made])).logits[:, -1].detach(), 1.0, [seed])[0]))
        assert made == line["ids"]


COUNTING = """
import sys, torch
from launcher.check.batch import _work

def counted(self, ids, forward=torch.nn.Embedding.forward):
    phase = "trained" if torch.is_grad_enabled() else "checked" if self.weight.requires_grad else "sampled"
    with open(phase, "a") as counts:
        print(int((ids == int(sys.argv[1])).sum()), file=counts)
    return forward(self, ids)

torch.nn.Embedding.forward = counted
_work("0", "run")
"""


def test_a_prompt_is_computed_once_for_its_group(world):
    """One of its tokens is counted at the embeddings. Twice would be 400, and once for each rollout 800."""
    tiny.write_jsonl(Path("long.jsonl"), [{"prompt": "a" * 40 + "~" * 200}])
    planned(world, "run", "data.path=long.jsonl", "method=full", "memory.micro_batch_tokens=auto", "train.steps=1")
    Path("count.py").write_text(COUNTING)
    execute(sys.executable, "count.py", str(tiny.tokenizer()("~")["input_ids"][-1]))
    for phase in ("sampled", "trained"):
        assert 200 <= sum(map(int, Path(phase).read_text().split())) < 300, phase


def test_a_killed_run_goes_on_elsewhere_with_the_same_rollouts(runs, world):
    tiny.write_jsonl(Path("rows.jsonl"), [row | {"fault": "kill"} for row in world.rows])
    settings = ["data.path=rows.jsonl", f"rl.reward={REWARDS}:faulty", "method=full", "checkpoint.every=2steps"]
    launch(*job(world, *settings), "output_dir=run", expect=1)
    assert len(metrics("run")) == 2
    assert "Going on from step 2" in launch("resume", "run", TWO, "strategy=zero2").out
    assert rollouts("run") == rollouts(runs / "full")
    assert curve(Path("run")) == pytest.approx(curve(runs / "full"), abs=1e-4)


def test_the_base_never_drifts_under_an_adapter_in_bf16(world):
    """The result is the stored base with the adapter, and is proved against the live model after all its sampling."""
    run_together([planned(world, "run", "precision=bf16", "train.steps=12")])
    assert len(metrics("run")) == 12
    assert "gives the run's own log-probabilities" in Path("run/model/README.md").read_text()
    assert 0 < max(curve(Path("run"), "logprob_gap")) < 0.05


@pytest.mark.parametrize(
    "kind", ["mistral", *(["mixtral", "gpt2", "gpt_oss", "qwen3", "gemma3_text"] if IS_SWEEP else [])]
)
def test_windows_sinks_and_experts_sample_and_share_prompts(world, kind):
    model = tiny.save_model(Path(kind).absolute(), kind)
    run_together([planned(world, "run", f"model.name={model}", "method=full")])
    assert read_json("run/plan.json")["sampling"]["shares_prompts"]
    assert curve(Path("run")) == pytest.approx(curve(rl_reference.replay(model, Path("run"))), abs=2e-4)


@pytest.mark.sweep
def test_users_see_rewards_in_evaluations_reports_and_cards(world):
    tiny.write_jsonl(Path("rows.jsonl"), [{"prompt": f"<script>{number}"} for number in range(8)])
    rewards = [f"rl.reward=launcher.check.rl_reward:high_tokens,{REWARDS}:slow_length", "rl.reward_weights=2,-0.5"]
    said = launch(*job(world, "data.path=rows.jsonl", *rewards, "eval.size=3", "train.steps=3"), "output_dir=run").out
    assert "step 3/3  reward " in said
    assert "Evaluation reward before training" in said
    assert " loss " not in said.partition("Training for")[2]
    for line in rl_reference.logged_steps(Path("run"))[0]:
        own = line["rewards"]
        assert own["slow_length"] == (len(line["completion"]) if len(line["completion"]) % 3 else None)
        assert line["reward"] == pytest.approx(2 * own["high_tokens"] - 0.5 * (own["slow_length"] or 0))
    last = metrics("run")[-1]
    assert {"reward_high_tokens", "reward_slow_length", "logged_calls", "entropy", "cut_off", "no_advantage"} < set(
        last
    )
    compared = launch("eval", "run", "--compare", "hardware=2cpu").out
    assert f"{-metrics('run')[0]['eval_loss_before']:.4f}" in compared
    assert f"{last['eval_reward']:.4f}" in compared
    call("report", "run", "--out", "report.html")
    page = Path("report.html").read_text()
    assert "Evaluation reward" in page
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert "`eval_reward`" in Path("run/model/README.md").read_text()
    assert f"reward {last['reward']:.4f}" in call("status", "run").out
