# One model learns both sides of a game:  rollstream up examples/selfplay/nim.yaml

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: train.jsonl # the model against itself
  eval: held_out.jsonl # against a perfect player, from the side that can win

agent:
  function: nim.py:play

gateway:
  port: 0 # any that is free

rollout:
  group_size: 8
  max_new_tokens: 32

eval:
  samples: 16
  every: 20

train:
  steps: 20
  groups_per_step: 4
  lr: 1e-5
  micro_batch_tokens: 256 # these rollouts are short, and smaller passes take less memory
