"""TRL's side of `benchmarks.media speed`. It takes its settings as one JSON argument."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, Image, List
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import SFTConfig, SFTTrainer

from benchmarks.common import read_lines
from launcher.check.trl_run import Clock


def main(job: dict[str, Any]) -> None:
    model, file = AutoModelForImageTextToText.from_pretrained(job["model"], dtype=torch.float32), Path(job["rows"])
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*_proj"))
    rows = [row | {"images": [str(file.parent / name) for name in row["images"]]} for row in read_lines(file)]
    settings = SFTConfig(
        **{"output_dir": job["out"], "save_strategy": "no", "report_to": "none", "disable_tqdm": True},
        **{"logging_steps": 1, "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "max_length": None},
        **{"learning_rate": job["lr"], "lr_scheduler_type": "constant", "num_train_epochs": 1},
        **{"per_device_train_batch_size": job["per_pass"], "gradient_accumulation_steps": job["passes"]},
        train_sampling_strategy="sequential",
    )
    data, clock = Dataset.from_list(rows).cast_column("images", List(Image())), Clock()
    processor = AutoProcessor.from_pretrained(job["processor"])
    SFTTrainer(model, args=settings, train_dataset=data, processing_class=processor, callbacks=[clock]).train()
    Path(job["out"], "steps.json").write_text(json.dumps(clock.steps))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
