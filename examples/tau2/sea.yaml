# GRPO on τ²-bench with AReaL-SEA's settings, for a node of GPUs. It has never been run at this size.
#   rollstream up examples/tau2/sea.yaml data.train=AReaL-tau2-data/tau2_rl_train.jsonl
# docs/guides/tau2.md has the set-up, and how to report pass^k.

model:
  path: Qwen/Qwen3-8B # SEA starts from a model that it has fine-tuned on its dialogues

data:
  train: inclusionAI/AReaL-tau2-data # name your downloaded copy: db_path leads to files beside it

environment:
  tau2:
    python: ~/tau2-bench # your own install: a checkout with a .venv, or its Python

user: # never trained here. SEA found that RL harms the agent if this model is weak.
  url: http://127.0.0.1:30000/v1
  model: user-simulator

rollout:
  engine: sglang
  group_size: 16
  max_new_tokens: 8192

sglang:
  servers: 3

eval:
  samples: 4 # for pass^1 to pass^4

train:
  epochs: 1
  groups_per_step: 16
  lr: 1e-5
  ranks: 4
  zero_stage: 3
  micro_batch_tokens: 32768
  gradient_checkpointing: true
