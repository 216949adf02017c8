"""The bytes that ranks send in a step of Qwen3-30B-A3B in full, with and without expert parallelism.

Eight real ranks train a scale model. Weights' bytes go with depth, width and inner sizes, and tokens' bytes with depth,
width and length. So inner sizes and length shrink alike, and every byte stands for the same number of real ones.
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks import work
from benchmarks.common import plan, read_lines
from launcher.check.report import markdown
from launcher.check.shapes import random_model, random_rows
from launcher.check.tiny import write_jsonl
from launcher.models.config import shipped_config
from launcher.units import GIB

RANKS, TOKENS, INNER, WIDTH, DEPTH = 8, 4096, 32, 32, 16
SETTINGS = {"FSDP": "parallel.expert=1", "Expert parallelism": "parallel.expert=8"}


def main() -> int:
    real, tokens = shipped_config("Qwen/Qwen3-30B-A3B"), TOKENS // INNER
    shape = {
        name: getattr(real, name)
        for name in ("num_experts", "num_experts_per_tok", "num_attention_heads", "num_key_value_heads")
    }
    shape |= {name: getattr(real, name) // INNER for name in ("moe_intermediate_size", "head_dim")}
    shape |= {"hidden_size": real.hidden_size // WIDTH, "num_hidden_layers": real.num_hidden_layers // DEPTH}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        model = random_model(scratch / "model", "qwen3_moe", vocab_size=real.vocab_size // INNER // DEPTH, **shape)
        job = [f"model.name={model}", f"data.path={write_jsonl(scratch / 'rows.jsonl', random_rows(RANKS, tokens))}"]
        job += [f"data.max_length={tokens}", f"train.global_batch_size={RANKS}", "eval.size=0", "method=full"]
        job += ["precision=bf16", "strategy=fsdp", "hardware=cpu", f"hardware.devices_per_node={RANKS}"]
        job += [f"hardware.cache_dir={scratch}"]
        runs = {(name, again): scratch / f"{name}-{again}" for again in (False, True) for name in SETTINGS}
        for (name, again), run in runs.items():
            plan(*job, SETTINGS[name], f"memory.activation_checkpointing={again}", "--out", run)
        work.counted(runs.values(), RANKS)
        sent = {
            key: sum(json.loads(file.read_text())["bytes"] for file in run.glob("counts-*.json")) / RANKS
            for key, run in runs.items()
        }
        losses = {key: read_lines(run / "metrics.jsonl")[0]["loss"] for key, run in runs.items()}
    shares = {(name, again): each / sent["FSDP", again] for (name, again), each in sent.items()}
    table = [
        (
            key[0],
            "yes" if key[1] else "no",
            f"{each * INNER * WIDTH * DEPTH / GIB:.1f}",
            f"{shares[key]:.1%}",
            f"{losses[key]:.4f}",
        )
        for key, each in sent.items()
    ]
    print(markdown(["", "checkpointed", "GiB that a rank sends on average", "of FSDP's", "loss"], table))
    return int(any(share >= 0.25 for (name, _), share in shares.items() if name != "FSDP"))


if __name__ == "__main__":
    sys.exit(main())
