"""Small parts of the benchmarks: what they check beyond speed, and that they still run."""

import random

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import kills, memory_measured
from launcher.check import reference, tiny
from launcher.check.batch import run_together

from support.commands import metrics, write_only
from support.sweep import sampled

pytestmark = pytest.mark.slow


@pytest.mark.cold
@pytest.mark.sweep
def test_a_few_seeded_faults(tmp_path):
    assert (
        kills.survive("fsdp", ["in a save", kills.HANG_UP, kills.LAST_KILL], None, random.Random(0), tmp_path).total()
        >= 4
    )


@pytest.mark.sweep
def test_predicted_peaks_are_close_to_measured_ones(tmp_path):
    settings = [
        *(("weights", f"method=full strategy={each}") for each in ("ddp", "fsdp", "zero2", "zero3")),
        ("activations", "method=qlora strategy=ddp"),
        ("experts", "method=qlora strategy=fsdp"),
        ("activations", "method=lora memory.activation_checkpointing=true strategy=fsdp"),
    ]
    settings = sampled(settings, [settings[-1]])
    for _, setting, predicted, measured in memory_measured.compare(settings, tmp_path):
        assert memory_measured.LOWEST <= predicted / measured - 1 <= memory_measured.HIGHEST, setting


def test_sft_and_dpo_losses_equal_trls(world, tmp_path):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

    rows = world.rows[: reference.BATCH]
    common = [*world.basics, f"data.limit={len(rows)}", "eval.size=0", "method=full", "train.steps=1", "hardware=cpu"]
    other = tiny.save_model(tmp_path / "other", seed=1)
    write_only(*common, "output_dir=sft")
    write_only(*common, "objective=dpo", f"reference={other}", "output_dir=dpo")
    run_together([tmp_path / "sft", tmp_path / "dpo"])

    settings = {
        "output_dir": "trl",
        "use_cpu": True,
        "bf16": False,
        "max_steps": 1,
        "report_to": "none",
        "save_strategy": "no",
    }
    settings |= {"per_device_train_batch_size": len(rows), "gradient_checkpointing": False}
    tokenizer, load = AutoTokenizer.from_pretrained(world.model), AutoModelForCausalLM.from_pretrained
    pairs = [{"prompt": row["prompt"] + "\n", "completion": row["response"]} for row in rows]
    sft = SFTTrainer(
        load(world.model), SFTConfig(**settings), train_dataset=Dataset.from_list(pairs), processing_class=tokenizer
    )
    assert metrics("sft")[0]["loss"] == pytest.approx(sft.train().training_loss, abs=1e-4)
    triples = [{"prompt": row["prompt"] + "\n", "chosen": row["chosen"], "rejected": row["rejected"]} for row in rows]
    dpo = DPOTrainer(
        load(world.model),
        load(other),
        DPOConfig(**settings),
        train_dataset=Dataset.from_list(triples),
        processing_class=tokenizer,
    )
    assert metrics("dpo")[0]["loss"] == pytest.approx(dpo.train().training_loss, abs=1e-4)
