# GRPO on GSM8K with SGLang, on eight GPUs: four train and four sample. The masker shares one.
#
#   rollstream install sglang
#   rollstream up examples/gsm8k/eight-gpus.yaml
#
# For a cluster, add settings such as scheduler.type=slurm train.nodes=2: see docs/guides/clusters.md.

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
  workers: 2
  group_size: 8
  max_new_tokens: 1024

rejection_sampling: # KPop
  metric: binary_kl
  upper: 2

sglang:
  servers: 4

train:
  steps: 200
  groups_per_step: 128
  lr: 5e-6
  ranks: 4
  zero_stage: 2
