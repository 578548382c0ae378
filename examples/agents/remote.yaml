# The quickstart, solved by an agent that you start yourself:
#
#   rollstream up examples/agents/remote.yaml
#   export OPENAI_BASE_URL=http://127.0.0.1:8400/v1 OPENAI_API_KEY=$(rollstream key remote me)
#   python examples/agents/remote.py

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: ../addition.jsonl

agent:
  remote: true

gateway:
  port: 8400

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
