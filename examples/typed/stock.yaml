# Trains a pydantic-ai agent:  pip install 'pydantic-ai-slim[openai]'
#                              rollstream up examples/typed/stock.yaml

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: train.jsonl
  eval: test.jsonl

agent:
  function: stock.py:run

gateway:
  port: 0 # any that is free

rollout:
  group_size: 8
  max_new_tokens: 64 # an untrained model rambles, which is slow on a CPU

train:
  steps: 8
  groups_per_step: 4
  lr: 1e-5
