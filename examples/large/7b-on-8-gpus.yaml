# GRPO on GSM8K for a 7B model, on one machine with eight 80 GB GPUs: four train and four sample.
# The masker shares one. This layout is planned with `rollstream check`, and has not been run.
#
#   rollstream install sglang
#   rollstream check examples/large/7b-on-8-gpus.yaml
#   rollstream up examples/large/7b-on-8-gpus.yaml

model:
  path: Qwen/Qwen2.5-7B-Instruct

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
  max_new_tokens: 2048

sglang:
  servers: 4

gpus:
  memory_gb: 80
  count: 8

train:
  steps: 200
  groups_per_step: 128
  ranks: 4
  zero_stage: 3
