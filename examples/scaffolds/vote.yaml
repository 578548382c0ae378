# The quickstart, answered by a vote of three:  rollstream up examples/scaffolds/vote.yaml

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: ../addition.jsonl

agent:
  function: flows.py:vote

reward:
  function: ../addition.py:reward # gets the attempt that won the vote

gateway:
  port: 0

rollout:
  group_size: 4
  max_new_tokens: 10

train:
  steps: 14
  lr: 1e-5
