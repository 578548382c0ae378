"""A config of AReaL's, for `rollstream import-areal`."""

CONFIG = """
experiment_name: sums v1.5
trial_name: 007
total_train_epochs: 3
cluster: {n_nodes: 2, fileroot: '${oc.env:NOT_SET_ANYWHERE}/runs'}
gconfig: {n_samples: 6, max_new_tokens: 300}
actor:
  backend: fsdp:d2
  path: Qwen/Qwen3-0.6B
  max_new_tokens: ${gconfig.max_new_tokens}
  optimizer: {lr: 3e-6, eps: 1e-7, beta2: 0.95}
ref:
  path: ${actor.path}
train_dataset: {path: openai/gsm8k, type: rl, batch_size: 100}
valid_dataset:
  path: ${train_dataset.path}
evaluator: {freq_epochs: 2}
"""
