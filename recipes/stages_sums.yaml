# SFT, DPO and GRPO in one job, each going on from the one before, on a 135M model. Minutes on a laptop's CPU.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
method: lora
data:
  max_length: 64
eval:
  size: 16
train:
  global_batch_size: 8
  steps: 8
stages:
  - objective: sft
    data.path: shipped:sums.jsonl
    train.lr: 5e-4
  - objective: dpo
    data.path: shipped:sum_pairs.jsonl
    train.lr: 5e-5
  - objective: grpo
    data.path: shipped:sums.jsonl
    rl: {reward: [exact], max_tokens: 4}
    train: {global_batch_size: 4, lr: 1e-4, schedule: constant}
