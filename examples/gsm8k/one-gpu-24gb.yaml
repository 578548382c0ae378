# GRPO on GSM8K with LoRA and the local engine, on one GPU of 24 GB, such as an L4 or an RTX 4090:
#
#   rollstream up examples/gsm8k/one-gpu-24gb.yaml
#
# It is planned with `rollstream check`, and has not been run on a GPU.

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
  group_size: 8
  max_new_tokens: 768

rejection_sampling: # KPop
  metric: binary_kl
  upper: 2

lora:
  rank: 16

train:
  steps: 200
  groups_per_step: 16
  lr: 5e-5

gpus: # for `check` on a machine without a GPU; `up` goes by the real one
  memory_gb: 23.5 # a little under what torch reports of an L4 or an A10G
  count: 1
