# pass^1 to pass^4 on one of τ²-bench's domains:
#   rollstream eval examples/tau2/evaluate.yaml model.path=MODEL \
#     data.train=$HOME/tau2-bench/data/tau2/domains/retail/tasks.json

model:
  path: Qwen/Qwen3-8B

data:
  train: tasks # name the domain's tasks.json
  split: train
  eval: ${data.train}
  eval_split: test # `base` has all tasks, as published figures do

environment:
  tau2:
    python: ~/tau2-bench

user:
  url: https://api.openai.com/v1
  model: gpt-4.1-2025-04-14
  key_env: OPENAI_API_KEY
  temperature: 0

judge: # checks nl_assertions. Without it, the score is labelled unofficial.
  url: ${user.url}
  model: ${user.model}
  key_env: ${user.key_env}
  temperature: 0

rollout:
  max_new_tokens: 8192

eval:
  samples: 4
