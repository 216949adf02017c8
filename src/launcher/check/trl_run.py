"""One fine-tune with TRL's SFTTrainer, on tokens from `launch data --json`. Takes its settings as one JSON argument."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback
from trl import SFTConfig, SFTTrainer


class Clock(TrainerCallback):
    """Notes each step's loss, and when it ended."""

    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if "loss" in logs:
            self.steps.append({"loss": float(logs["loss"]), "ended": time.time()})


def main(job: dict[str, Any]) -> None:
    on_gpu = job["device"] == "cuda"
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[job["precision"]]
    loading: dict[str, Any] = {}
    if job["method"] == "qlora":
        nf4 = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
        loading = {"quantization_config": nf4, "device_map": {"": job["device"]}}
    model = AutoModelForCausalLM.from_pretrained(
        job["model"], dtype=torch.float32 if job["method"] == "full" else dtype, **loading
    )
    if job["method"] != "full":
        torch.manual_seed(0)
        model = get_peft_model(
            model, LoraConfig(r=job["r"], lora_alpha=2 * job["r"], target_modules="all-linear", task_type="CAUSAL_LM")
        )
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    settings = SFTConfig(
        **{
            "output_dir": job["out"],
            "save_strategy": "no",
            "report_to": "none",
            "logging_steps": 1,
            "disable_tqdm": True,
        },
        **{
            "use_cpu": not on_gpu,
            "bf16": dtype == torch.bfloat16,
            "fp16": dtype == torch.float16,
            "learning_rate": job["lr"],
            "lr_scheduler_type": "constant",
            "num_train_epochs": 1,
        },
        **{
            "train_sampling_strategy": "sequential",
            "max_length": None,
            "dataset_kwargs": {"skip_prepare_dataset": True},
        },
        **job["settings"],
    )
    rows = [json.loads(line) for line in Path(job["tokens"]).read_text(encoding="utf-8").splitlines()]
    clock = Clock()
    trainer = SFTTrainer(
        model, args=settings, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, callbacks=[clock]
    )
    trainer.train()
    if trainer.is_world_process_zero():
        peak = torch.cuda.max_memory_allocated() if on_gpu else None
        Path(job["out"], "result.json").write_text(json.dumps({"steps": clock.steps, "gpu_peak": peak}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
