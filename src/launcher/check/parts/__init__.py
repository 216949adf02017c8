"""Each part is a module here with `run(bench)`, which yields results as it has them."""

# The most important first.
PARTS = {
    "train": "Train, resume, export and sample through the real commands, against plain PyTorch.",
    "kernels": "Attention, the chunked loss and quantised layers, against their plain forms.",
    "strategies": "Each strategy, method and precision, and a checkpoint moved between them.",
    "memory": "Predicted against measured peaks, on the device and in host RAM.",
    "speed": "LoRA, FP8, QLoRA and experts on the largest model that suits the card, beside TRL if installed.",
    "rl": "GRPO against plain PyTorch, its rollouts on each layout, distillation, and vLLM with --vllm.",
    "paging": "8-bit AdamW with its state in CUDA's managed memory.",
    "long": "Split, tiled and offloaded sequences against plain PyTorch, and 350,000 tokens on a large card.",
}
VLLM_VARIABLE = "LAUNCH_CHECK_VLLM"
"""How a part's process learns of `--vllm`."""
