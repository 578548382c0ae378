# A Bradley-Terry reward model on Anthropic's hh-rlhf, some of whose text is offensive:
#   rollstream up examples/alignment/reward_model.yaml
# A whole epoch needs a GPU; on a laptop, add train.steps=30. For your own rows, add data.train=FILE.

algorithm: reward_model

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: Anthropic/hh-rlhf
  holdout: 300 # rows that are never trained on, to evaluate with
  max_tokens: 512 # longer rows are counted and passed over

train:
  epochs: 1
  groups_per_step: 16 # pairs
  lr: 1e-4
  lr_schedule: cosine
  warmup: 0.1
  min_lr_ratio: 0.1
  micro_batch_tokens: 512 # suits a CPU; a GPU wants thousands

eval:
  every: 100
