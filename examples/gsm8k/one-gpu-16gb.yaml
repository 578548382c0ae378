# GRPO on GSM8K with LoRA and the local engine, on one GPU of 16 GB, such as a T4:
#
#   rollstream up examples/gsm8k/one-gpu-16gb.yaml
#
# It computes in float16, which a T4 has. It has run only with random weights, on an H100 that
# was held to the shares of such a card.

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
  max_new_tokens: 512

rejection_sampling: # KPop
  metric: binary_kl
  upper: 2

masker:
  score: false # saves a copy of the model; the trainer still masks

lora:
  rank: 16

train:
  steps: 200
  groups_per_step: 8
  lr: 5e-5

gpus: # for `check` on a machine without a GPU; `up` goes by the real one
  memory_gb: 15.6 # a little under what torch reports of a T4
  count: 1
