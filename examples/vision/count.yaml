# Rewards a vision-language model for counting circles. It needs the `vision` extra.
#
#   rollstream up examples/vision/count.yaml

model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  images: true
  image_options:
    do_image_splitting: false # 64 tokens an image, in the place of over 1,000

data:
  train: count.jsonl
  fields: [answer]
  holdout: 80

reward:
  function: rollstream.producers.rewards.maths:reward

lora: # only the language model has layers of these names, so the vision tower stays as it is
  target_modules: [gate_proj, up_proj, down_proj]

rollout:
  group_size: 8
  max_new_tokens: 3

masker:
  score: false # the trainer's own masks spare a pass through the vision tower

train:
  steps: 12
  groups_per_step: 4
  lr: 2e-4
  micro_batch_tokens: 128

eval:
  every: 12
