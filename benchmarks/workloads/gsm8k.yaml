# benchmarks/gsm8k.py names the data.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  prompt_field: question
  fields: [answer]
  suffix: ' Work step by step, and end with the answer in \boxed{}.'
reward:
  function: rollstream.producers.rewards.maths:reward
rollout:
  group_size: 8
  max_new_tokens: 128
train:
  groups_per_step: 4
  lr: 1e-6
