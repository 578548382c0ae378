# What the containers of SGLang and vLLM have in common. gpu.yaml and vllm.yaml extend it.

services:
  server:
    user: 1000:1000 # the owner of the volumes
    environment:
      HOME: /tmp # for the kernels that it compiles
      USER: server
      HF_HUB_OFFLINE: 1
      HF_HUB_DISABLE_TELEMETRY: 1
    volumes:
      - { type: bind, source: .., target: /project, read_only: true }
      - data:/data:ro
      - models:/models:ro
    labels:
      rollstream.recipe: ${RECIPE:-} ${ARGS:-}
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]
    shm_size: 16gb
    ulimits: { memlock: -1 }
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging: { driver: local }
    attach: false
    restart: on-failure:5 # so that a server which cannot start ends `up`
    healthcheck:
      interval: 10s
      timeout: 10s
      retries: 6
      start_period: 20m
