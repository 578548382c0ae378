# vLLM generates, in place of SGLang. docs/guides/compose.md is the manual.
#
#   docker compose -f compose.yaml -f compose/gpu.yaml -f compose/vllm.yaml up

x-script: &script >- # `prepare` has written the recipe's model, its flags and the keys to that file
  . "/data/$$0.env" && exec vllm serve "$$MODEL" $$FLAGS "$$@"

x-server: &server
  extends: { file: compose/server.yaml, service: server }
  image: vllm/vllm-openai:v0.36.0
  depends_on:
    prepare: { condition: service_completed_successfully }
  healthcheck: # any answer will do: the route wants a key, and nothing answers before it is ready
    test: [CMD, curl, -sS, -o, /dev/null, "http://127.0.0.1:8000/health"]

services:
  prepare:
    command: >-
      prepare ${RECIPE:-examples/gsm8k/grpo.yaml} gateway.url=http://gateway:8400
      train.ranks=2 ${ARGS:-}
      rollout.engine=vllm vllm.urls=http://vllm:8000 vllm.eval_url=http://vllm-evaluator:8000
      kafka.bootstrap=kafka:19092 run.dir=/data/runs/$${run.name}
    environment:
      ROLLSTREAM_COMPOSE_GPUS: >-
        trainer=${TRAINER_GPUS:-0,1} vllm=${VLLM_GPUS:-0} masker=${MASKER_GPU:-1}
        evaluator=${EVALUATOR_GPU:-${MASKER_GPU:-1}}
        rollout=${ROLLOUT_GPU:-${MASKER_GPU:-1}}
      VLLM_ARGS: ${VLLM_ARGS:-}

  sglang: !reset null
  sglang-evaluator: !reset null

  vllm:
    <<: *server
    entrypoint: [sh, -ac, *script, vllm]
    command: --host 0.0.0.0 --port 8000 ${VLLM_ARGS:-}
    environment:
      CUDA_VISIBLE_DEVICES: ${VLLM_GPUS:-0}

  # The evaluator's own. If the recipe needs none, it says so and exits.
  vllm-evaluator:
    <<: *server
    entrypoint: [sh, -ac, *script, vllm-evaluator]
    command: --host 0.0.0.0 --port 8000
    environment:
      CUDA_VISIBLE_DEVICES: ${EVALUATOR_GPU:-${MASKER_GPU:-1}}

  follower:
    command: run vllm vllm.urls=http://vllm:8000
    depends_on: !override
      vllm: { condition: service_healthy }
