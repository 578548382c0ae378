# GRPO on GSM8K for a mixture of experts with 235B parameters, on ten nodes with eight 141 GB GPUs
# each: eight nodes train, and two sample and score. This layout is planned with `rollstream check`,
# and has not been run.
#
#   rollstream install sglang
#   rollstream check examples/large/qwen3-235b-on-80-gpus.yaml
#   rollstream up examples/large/qwen3-235b-on-80-gpus.yaml scheduler.type=slurm \
#     kafka.bootstrap=HOST:9092 store.uri=s3://BUCKET/runs
#
# A version takes 470 GB, and a checkpoint 2.8 TB. Single turns need no gateway. For an agent on
# twice these GPUs or more, see "Many gateways" in docs/guides/production.md before the run begins.

run:
  work_timeout: 21600 # each host fetches and reads the model's 470 GB as it starts

model:
  path: Qwen/Qwen3-235B-A22B

data:
  train: openai/gsm8k
  subset: main
  prompt_field: question
  fields: [answer]
  suffix: ' Work step by step, and end with the answer in \boxed{}.'

reward:
  function: rollstream.producers.rewards.maths:reward

rollout:
  engine: sglang
  workers: 4
  group_size: 8
  max_new_tokens: 8192
  max_batch: 256

masker:
  engine: sglang # no single GPU holds the model

sglang:
  servers: 2

gpus:
  sglang: 8
  memory_gb: 141

train:
  steps: 200
  groups_per_step: 128
  micro_batch_tokens: 16384
  gradient_checkpointing: true
  ranks: 64
  nodes: 8
  zero_stage: 3
  parallel:
    pipeline: 4
    expert: 8 # so tokens travel to their experts within a node
