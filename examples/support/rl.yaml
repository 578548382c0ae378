# The second stage: the model serves a scripted customer, and is rewarded if the orders end up as
# the task's reference actions leave them. After sft.yaml:
#   rollstream up examples/support/rl.yaml model.path=runs/support-model
#   rollstream eval runs/support-rl data.eval=examples/support/test.jsonl

run:
  name: support-rl

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct # which never calls a tool before SFT

data:
  train: train.jsonl

environment:
  function: shop.py:Shop
  max_turns: 5

user:
  script: shop.py:customer

gateway:
  port: 0 # any that is free

rollout:
  group_size: 4
  max_new_tokens: 48

eval:
  temperature: 0

staleness:
  run_ahead: 1

masker:
  score: false # saves a pass and a copy of the model; the trainer still masks

train:
  steps: 7
  groups_per_step: 8
  lr: 7e-6 # at 3e-5 it swings from one action to another
  lr_schedule: linear
  min_lr_ratio: 0.2
  micro_batch_tokens: 1280
