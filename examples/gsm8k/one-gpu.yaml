# GRPO on GSM8K with SGLang, on one GPU of 80 GB that all roles share:
#
#   rollstream install sglang
#   rollstream up examples/gsm8k/one-gpu.yaml
#
# It trains all weights. It is planned with `rollstream check`, and has not been run on a GPU.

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

rejection_sampling: # KPop
  metric: binary_kl
  upper: 2

train:
  steps: 200
  groups_per_step: 32
  lr: 5e-6

gpus: # for `check` on a machine without a GPU; `up` goes by the real one
  memory_gb: 80
  count: 1
