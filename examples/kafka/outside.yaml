# A run that trains on what others write to Kafka:  rollstream up examples/kafka/outside.yaml
# Then any of these gets a group trained:
#
#   python examples/kafka/produce.py runs/outside
#   examples/kafka/produce.sh runs/outside examples/kafka/group.jsonl
#   npm install --prefix examples/kafka
#   node examples/kafka/produce.mjs runs/outside examples/kafka/group.jsonl
#
# The last two send the same group, and a group is trained once.

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

train:
  groups_per_step: 1
  lr: 1e-5
