# SGLang generates, and the trainer has a rank on each of two GPUs. docs/guides/compose.md is the manual.
#
#   docker compose -f compose.yaml -f compose/gpu.yaml up
#
# As in any overlay, paths are relative to compose.yaml.

x-gpus: &gpus # CUDA_VISIBLE_DEVICES picks among them
  resources:
    reservations:
      devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

x-with-cuda: &with-cuda
  build: { args: { TORCH_BACKEND: "" } }
  deploy: *gpus

x-script: &script >- # `prepare` has written the recipe's model, its flags and the admin key to that file
  . "/data/$$0.env" && exec python3 -m sglang.launch_server --model-path "$$MODEL" $$FLAGS "$$@"

x-server: &server
  extends: { file: compose/server.yaml, service: server }
  image: lmsysorg/sglang:v1.0.1
  depends_on:
    prepare: { condition: service_completed_successfully }
  healthcheck:
    test: [CMD, curl, -fsS, -o, /dev/null, "http://127.0.0.1:30000/ready"]

services:
  # It asks the GPUs for their size, and divides each among the containers that have it.
  prepare:
    <<: *with-cuda
    command: >-
      prepare ${RECIPE:-examples/gsm8k/grpo.yaml} gateway.url=http://gateway:8400
      train.ranks=2 ${ARGS:-}
      rollout.engine=sglang sglang.urls=http://sglang:30000
      sglang.eval_url=http://sglang-evaluator:30000
      kafka.bootstrap=kafka:19092 run.dir=/data/runs/$${run.name}
    environment:
      ROLLSTREAM_COMPOSE_GPUS: >-
        trainer=${TRAINER_GPUS:-0,1} sglang=${SGLANG_GPUS:-0} masker=${MASKER_GPU:-1}
        evaluator=${EVALUATOR_GPU:-${MASKER_GPU:-1}}
        rollout=${ROLLOUT_GPU:-${MASKER_GPU:-1}}
      SGLANG_ARGS: ${SGLANG_ARGS:-}

  trainer:
    <<: *with-cuda
    shm_size: 16gb # NCCL passes tensors between the ranks through it
    ulimits: { memlock: -1 }
    environment:
      CUDA_VISIBLE_DEVICES: ${TRAINER_GPUS:-0,1}

  masker:
    <<: *with-cuda
    environment:
      CUDA_VISIBLE_DEVICES: ${MASKER_GPU:-1}

  evaluator:
    <<: *with-cuda
    environment:
      CUDA_VISIBLE_DEVICES: ${EVALUATOR_GPU:-${MASKER_GPU:-1}}

  # Only for a reward model, a judge or a simulated user of its own.
  rollout:
    <<: *with-cuda
    environment:
      CUDA_VISIBLE_DEVICES: ${ROLLOUT_GPU:-${MASKER_GPU:-1}}

  sglang:
    <<: *server
    entrypoint: [sh, -ac, *script, sglang]
    command: >-
      --host 0.0.0.0 --port 30000 --grammar-backend llguidance --incremental-streaming-output
      ${SGLANG_ARGS:-}
    environment:
      CUDA_VISIBLE_DEVICES: ${SGLANG_GPUS:-0}

  # The evaluator's own. If the recipe needs none, it says so and exits.
  sglang-evaluator:
    <<: *server
    entrypoint: [sh, -ac, *script, sglang-evaluator]
    command: --host 0.0.0.0 --port 30000 --grammar-backend llguidance --incremental-streaming-output
    environment:
      CUDA_VISIBLE_DEVICES: ${EVALUATOR_GPU:-${MASKER_GPU:-1}}

  # Loads each new version into the run's server.
  follower:
    extends: { file: compose/rollstream.yaml, service: role }
    command: run sglang sglang.urls=http://sglang:30000
    depends_on:
      sglang: { condition: service_healthy }
