"""On the same rollouts, GRPO and distillation have TRL's losses, and end in TRL's weights."""

from pathlib import Path

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DistillationConfig, DistillationTrainer, GRPOConfig, GRPOTrainer

from launcher.check import rl_reference, tiny
from launcher.check.batch import run_together
from launcher.rl.drawing import draw

from support.commands import curve, metrics, write_only
from support.rl import planned
from support.sweep import in_sweep

pytestmark = pytest.mark.slow
STEPS, PROMPTS = 3, 3
# With so large an epsilon, AdamW's step is proportional to the gradient. So equal weights mean equal gradients.
OURS = [f"train.steps={STEPS}", f"train.global_batch_size={PROMPTS}", "train.lr=0.2", "train.epsilon=1", "method=full"]
OURS += ["train.schedule=constant", "train.weight_decay=0", "train.clip=0", "train.shuffle=false"]
THEIRS = {"learning_rate": 0.2, "adam_epsilon": 1.0, "lr_scheduler_type": "constant", "max_grad_norm": 1e9}
THEIRS |= {
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "shuffle_dataset": False,
    "logging_steps": 1,
}
THEIRS |= {"max_completion_length": rl_reference.TOKENS, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
GRPO = {
    "dapo": ("", {}),
    "grpo-kl": ("rl.loss=grpo kl.beta=0.5 rl.temperature=0.7", {"loss_type": "grpo", "beta": 0.5, "temperature": 0.7}),
    "dr_grpo": ("rl.loss=dr_grpo", {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "updates": (
        "rl.updates=2 rl.clip=0.01 rl.clip_high=0.02",
        {"num_iterations": 2, "epsilon": 0.01, "epsilon_high": 0.02},
    ),
    "gspo": (
        "rl.loss=gspo rl.updates=2 rl.clip=0.01",
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "num_iterations": 2, "epsilon": 0.01},
    ),
}
DISTILL = {
    "forward": ("", {"beta": 0.0}),
    "mixed": ("distill.kl=mixed distill.mix=0.3 distill.temperature=2", {"beta": 0.3, "temperature": 2.0}),
    "sampled": ("distill.on_policy=1 rl.max_tokens=9 hardware=2cpu strategy=fsdp", {"beta": 1.0}),
    "partly-sampled": ("distill.on_policy=0.75 rl.max_tokens=9 memory.chunked_loss=false", {"beta": 1.0}),
}


@pytest.fixture(scope="module")
def runs(once, world):
    def make(folder):
        teacher = tiny.save_model(folder / "teacher", seed=1, hidden_size=48)
        for name, (setting, _) in GRPO.items():
            planned(world, folder / name, *OURS, *setting.split())
        for name, (setting, _) in DISTILL.items():
            chosen = ["objective=distill", f"teacher={teacher}", "hardware=cpu", "eval.size=0", *OURS, *setting.split()]
            write_only(*world.basics, *chosen, f"output_dir={folder / name}")
        run_together([folder / name for name in GRPO | DISTILL])

    return once("rl-against-trl", make)


def prompts(world):
    return Dataset.from_list([{"prompt": row["prompt"] + "\n"} for row in world.rows])


def assert_same(run, trainer, world, updates=1):
    lines = [line for line in trainer.state.log_history if "grad_norm" in line][updates - 1 :: updates]
    assert curve(run) == pytest.approx(curve(lines), abs=1e-4)
    start, ours = load_file(world.model / "model.safetensors"), load_file(run / "model/model.safetensors")
    for name, theirs in trainer.model.state_dict().items():
        moved = (theirs - start[name]).norm()
        assert (ours[name] - theirs).norm() < 1e-3 * moved, name
        assert (ours[name] - theirs).abs().max() < 1e-5, name


@pytest.mark.parametrize("name", GRPO)
def test_grpo(runs, world, name):
    steps, options = rl_reference.logged_steps(runs / name), GRPO[name][1]
    waiting, updates = iter(steps), options.get("num_iterations", 1)

    class Replaying(GRPOTrainer):
        def _generate_single_turn(self, *_, **__):
            self.lines = next(waiting)
            return [line["ids"] for line in self.lines], None, None

    def reward(completions, **_):
        return [line["reward"] for line in trainer.lines]

    batch = {"num_generations": rl_reference.GROUP, "per_device_train_batch_size": PROMPTS * rl_reference.GROUP}
    settings = GRPOConfig("trl", max_steps=STEPS * updates, **batch, **THEIRS, **options)
    trainer = Replaying(str(world.model), reward_funcs=reward, args=settings, train_dataset=prompts(world))
    trainer.train()
    assert_same(runs / name, trainer, world, updates)
    assert updates == 1 or max(curve(runs / name, "clipped")) > 0.05


@pytest.mark.parametrize("name", DISTILL)
def test_distillation(runs, world, name):
    tokenizer, share = AutoTokenizer.from_pretrained(world.model), {"sampled": 1, "partly-sampled": 0.75}.get(name, 0)

    class Answering(DistillationTrainer):
        """With the data's answers, or with its own model's draws under our seeds."""

        @torch.no_grad()
        def answer(self, prompt, place):
            number, made = self.state.global_step * PROMPTS + place, []
            if int((number + 1) * share) == int(number * share):
                return [*tokenizer(world.rows[number]["response"], add_special_tokens=False)["input_ids"], tiny.EOS]
            while len(made) < rl_reference.TOKENS and tiny.EOS not in made:
                logits = self.model(torch.tensor([prompt + made])).logits[:, -1]
                made.append(int(draw(logits, 1.0, [(0, self.state.global_step + 1, place, len(prompt + made))])[0]))
            return made

        def _generate_single_turn(self, prompt_ids, *_, **__):
            return [self.answer(prompt, place) for place, prompt in enumerate(prompt_ids)]

    settings = DistillationConfig(
        "trl", max_steps=STEPS, per_device_train_batch_size=PROMPTS, **THEIRS, **DISTILL[name][1]
    )
    trainer = Answering(str(world.model), str(runs / "teacher"), args=settings, train_dataset=prompts(world))
    trainer.train()
    assert_same(runs / name, trainer, world)


@pytest.mark.parametrize(("student_rows", "teacher_rows"), [(259, 320), in_sweep(320, 259)])
def test_a_teacher_may_pad_its_vocabulary_differently(world, student_rows, teacher_rows):
    student = tiny.save_model(Path("student").absolute(), vocab_size=student_rows)
    teacher = tiny.save_model(Path("teacher").absolute(), seed=1, vocab_size=teacher_rows)
    chosen = [*world.basics, f"model.name={student}", f"teacher={teacher}", "objective=distill", "eval.size=0", *OURS]
    # A student in 4 bits leaves its teacher as it is.
    cases = {"run": [], "qlora": ["method=qlora"], "nf4": ["distill.teacher_precision=nf4"]}
    for name, settings in cases.items():
        write_only(*chosen, "hardware=cpu", "train.steps=1", *settings, f"output_dir={name}")
    run_together(list(map(Path, cases)))
    tokenizer, models = tiny.tokenizer(), [AutoModelForCausalLM.from_pretrained(each) for each in (student, teacher)]

    def expected():
        terms = []
        for row in world.rows[:PROMPTS]:
            answer = [*tokenizer(row["response"], add_special_tokens=False)["input_ids"], tiny.EOS]
            logits = [
                rl_reference.completion_logits(each, tokenizer(row["prompt"] + "\n")["input_ids"], answer)
                for each in models
            ]
            own, other = (each[:, :259].log_softmax(-1) for each in logits)
            terms.append((other.exp() * (other - own)).sum(-1))
        return torch.cat(terms).mean().item()

    def round_to_nf4(model):
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        for layer in (each for each in model.model.layers.modules() if isinstance(each, torch.nn.Linear)):
            packed = quantize_4bit(layer.weight.data, blocksize=64, quant_type="nf4", compress_statistics=True)
            layer.weight.data = dequantize_4bit(*packed)

    assert metrics("run")[0]["loss"] == pytest.approx(expected(), abs=1e-5)
    for name, index, folder in (("qlora", 0, student), ("nf4", 1, teacher)):
        round_to_nf4(models[index])
        assert metrics(name)[0]["loss"] == pytest.approx(expected(), abs=1e-5)
        models[index] = AutoModelForCausalLM.from_pretrained(folder)
