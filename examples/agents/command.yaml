# The quickstart, solved by a command:  rollstream up examples/agents/command.yaml

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: ../addition.jsonl

agent:
  command: python ask.py # gets the row on its input, and the gateway in OPENAI_* and ANTHROPIC_*

reward:
  function: ../addition.py:reward # without it, the command prints the reward on its last line

gateway:
  port: 0 # any that is free

rollout:
  group_size: 8
  max_new_tokens: 10

rejection_sampling:
  metric: binary_kl
  upper: 2

train:
  steps: 14
  groups_per_step: 4
  lr: 1e-5
  micro_batch_tokens: 256 # these rollouts are short, and smaller passes take less memory
