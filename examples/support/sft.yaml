# The first stage: 144 dialogues show the model how to call the shop's tools.
#   rollstream up examples/support/sft.yaml
#   rollstream export runs/support-sft runs/support-model

algorithm: sft

run:
  name: support-sft

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: demonstrations.jsonl

train:
  epochs: 1
  groups_per_step: 4 # dialogues
  lr: 1.5e-4
  lr_schedule: linear
  warmup: 0.1
  min_lr_ratio: 0.3
