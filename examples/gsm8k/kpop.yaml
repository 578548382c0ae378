# KPop on GSM8K, with the settings of AReaL's gsm8k_kpop example. It is sized for GPUs, and reading
# the data from the hub needs the `hub` extra. On a laptop, with a local file:
#
#   rollstream up examples/gsm8k/kpop.yaml data.train=train.jsonl \
#     model.path=HuggingFaceTB/SmolLM2-135M-Instruct rollout.max_new_tokens=256 \
#     rollout.max_batch=16 train.groups_per_step=4

run:
  name: gsm8k-kpop
  seed: 1

model:
  path: Qwen/Qwen2.5-1.5B-Instruct

data:
  train: openai/gsm8k
  subset: main
  prompt_field: question
  fields: [answer]
  suffix: ' Work step by step, and end with the answer in \boxed{}.'

reward:
  function: rollstream.producers.rewards.maths:reward

rollout:
  group_size: 4
  max_new_tokens: 1024
  temperature: 1.0

advantage:
  drop_no_signal: false
  reward_bias: -0.5
  reward_scaling: 10
  reward_clip: 20
  reward_norm: { mean_level: group, std_level: group }
  adv_norm: { mean_level: batch, std_level: batch }

staleness:
  run_ahead: 2

rejection_sampling: # masks tokens by the binary KL divergence of their probabilities
  level: token
  action: mask
  metric: binary_kl
  upper: 2

loss:
  eps_clip: 0.4

train:
  steps: 290 # 10 epochs
  groups_per_step: 256
  lr: 1.7e-5
  betas: [0.9, 0.999]
  eps: 1e-8
  weight_decay: 0.017
  max_grad_norm: 1.0
