# A gateway that waits for agents, and learns from the conversations that you rate:
#
#   rollstream up examples/online.yaml
#   export OPENAI_BASE_URL=http://127.0.0.1:8400/v1 OPENAI_API_KEY=$(rollstream key online me)
#   python examples/online/chat.py          # or any agent: see docs/guides/online.md
#   rollstream rate online 1

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

gateway:
  port: 8400
  rating_window: 86400 # seconds for which a conversation can still be rated

rollout:
  max_new_tokens: 512 # the most for one reply, whatever a request asks for

rejection_sampling: # ratings come late, so masks stand in for a limit on staleness
  metric: binary_kl
  upper: 2

train:
  steps: 1000000 # the gateway stops with the last step
  groups_per_step: 8 # rated conversations in one update
  batch_wait: 60 # seconds after which fewer will do
  lr: 5e-6
