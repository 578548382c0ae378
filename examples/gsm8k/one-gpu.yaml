# GRPO on GSM8K with SGLang, on one GPU of 80 GB that all roles share:
#
#   rollstream install sglang
#   rollstream up examples/gsm8k/one-gpu.yaml

model:
  path: Qwen/Qwen2.5-1.5B-Instruct

data:
  train: openai/gsm8k
  subset: main
  prompt_field: question
  fields: [answer]
  suffix: ' Work step by step, and end with the answer in \boxed{}.'

reward:
  function: rollstream.producers.rewards.maths:reward

rollout:
  engine: sglang
  group_size: 8
  max_new_tokens: 1024
  max_batch: 256

rejection_sampling: # KPop
  metric: binary_kl
  upper: 2

train:
  steps: 200
  groups_per_step: 32
  lr: 5e-6
  micro_batch_tokens: 2048

gpus: # each process's share of the GPU's memory
  trainer: 0.55
  sglang: 0.3
  masker: 0.12
