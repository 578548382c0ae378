model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ../../examples/addition.jsonl
agent:
  function: turns_agent.py:run
gateway:
  port: 0
rollout:
  group_size: 8
  max_new_tokens: 16
  max_batch: 32
train:
  groups_per_step: 4
  lr: 1e-6
  micro_batch_tokens: 6144 # a whole step, so that the system prompt is computed once
