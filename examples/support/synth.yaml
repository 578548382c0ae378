# Has a model write more tasks and dialogues for the shop:
#   rollstream synth examples/support/synth.yaml
# This writer fits a laptop, and is too weak for real use. Name a strong one:
#   synth.writer='{url: https://HOST/v1, model: NAME, key_env: MY_KEY}'

run:
  name: support-synth

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  eval: test.jsonl # a task that is like one of these is removed

environment:
  function: shop.py:Shop
  max_turns: 5

user:
  script: shop.py:customer

synth:
  writer:
    path: HuggingFaceTB/SmolLM2-360M-Instruct
    temperature: 0.7
    max_tokens: 300
    timeout: 1800
  brief: Each user has one wish about one order, and names that order by its number.
  rounds: 2
  plans: 3
  tasks_per_plan: 8
