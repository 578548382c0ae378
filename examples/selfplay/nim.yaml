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
  group_size: 6
  max_new_tokens: 4

advantage:
  drop_no_signal: false # a mastered game always ends alike, which would stop the run

loss:
  entropy_bonus: 0.15 # or both sides settle on the same mistakes

eval:
  samples: 64
  every: 40

train:
  steps: 40
  groups_per_step: 5
  lr: 1e-5
  lr_schedule: linear
  betas: [0.5, 0.999] # little momentum, since the opponent changes with every step
  micro_batch_tokens: 256 # these rollouts are short, and smaller passes take less memory
