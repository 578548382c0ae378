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

services:
  # It asks the GPUs for their size, and divides each among the containers that have it.
  prepare:
    <<: *with-cuda
    command: >-
      prepare ${RECIPE:-examples/gsm8k/grpo.yaml} gateway.url=http://gateway:8400
      train.ranks=2 ${ARGS:-}
      rollout.engine=sglang sglang.urls=http://sglang:30000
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
    image: lmsysorg/sglang:v1.0.1
    user: 1000:1000 # the owner of the volumes
    # `prepare` has written the recipe's model, its flags and the admin key, to that file.
    entrypoint:
      - sh
      - -ac
      - >-
        . /data/sglang.env && exec python3 -m sglang.launch_server
        --model-path "$$MODEL" $$FLAGS "$$@"
      - sglang
    command: >-
      --host 0.0.0.0 --port 30000 --grammar-backend llguidance --incremental-streaming-output
      ${SGLANG_ARGS:-}
    environment:
      CUDA_VISIBLE_DEVICES: ${SGLANG_GPUS:-0}
      HOME: /tmp # for the kernels that it compiles
      USER: sglang
      HF_HUB_OFFLINE: 1
      HF_HUB_DISABLE_TELEMETRY: 1
    volumes:
      - { type: bind, source: ., target: /project, read_only: true }
      - data:/data:ro
      - models:/models:ro
    labels:
      rollstream.recipe: ${RECIPE:-} ${ARGS:-}
    deploy: *gpus
    shm_size: 16gb
    ulimits: { memlock: -1 }
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging: { driver: local }
    attach: false
    restart: on-failure:5 # so that a server which cannot start ends `up`
    depends_on:
      prepare: { condition: service_completed_successfully }
    healthcheck:
      test: [CMD, curl, -fsS, -o, /dev/null, "http://127.0.0.1:30000/ready"]
      interval: 10s
      timeout: 10s
      retries: 6
      start_period: 20m

  # Loads each new version into that server.
  follower:
    extends: { file: compose/rollstream.yaml, service: role }
    command: run sglang sglang.urls=http://sglang:30000
    depends_on:
      sglang: { condition: service_healthy }
