# `docker compose up` trains the quickstart on a CPU. docs/guides/compose.md is the manual.
name: rollstream

services:
  # Runs once at every `up`. The first time, it makes the passwords of Kafka and its UI.
  logins:
    extends: { file: compose/rollstream.yaml, service: container }
    command: logins /logins kafka:19092 127.0.0.1:${KAFKA_PORT:-9092}
    volumes: ["logins:/logins"]
    restart: "no"

  kafka:
    extends: { file: compose/kafka.yaml, service: broker }
    depends_on:
      logins: { condition: service_completed_successfully }

  # With `--profile ui`. Its login: `docker compose exec cli grep ^spring /logins/ui.properties`
  kafka-ui:
    extends: { file: compose/kafka.yaml, service: ui }
    profiles: [ui]
    depends_on:
      kafka: { condition: service_healthy }

  # The UI itself would answer any web page, so only this is published.
  kafka-ui-proxy:
    extends: { file: compose/rollstream.yaml, service: role }
    profiles: [ui]
    command: ui_proxy http://kafka-ui:8080
    restart: unless-stopped
    ports: ["127.0.0.1:${UI_PORT:-8080}:8080"]
    depends_on:
      kafka-ui: { condition: service_started }

  # Runs once at every `up`: checks the recipe, downloads the model, and begins or resumes the run.
  prepare:
    extends: { file: compose/rollstream.yaml, service: container }
    command: >-
      prepare ${RECIPE:-examples/quickstart.yaml} gateway.url=http://gateway:8400 ${ARGS:-}
      kafka.bootstrap=kafka:19092 run.dir=/data/runs/$${run.name}
    restart: "no"
    depends_on:
      kafka: { condition: service_healthy }

  # Prints a line for each step, and outlasts the run: `docker compose exec cli rollstream ...`
  cli:
    <<: &prepared
      extends: { file: compose/rollstream.yaml, service: role }
      depends_on:
        prepare: { condition: service_completed_successfully }
    command: watch
    working_dir: /data
    restart: unless-stopped

  dispatcher: { <<: *prepared, command: run dispatcher }
  rollout: { <<: *prepared, command: run rollout }
  grouper: { <<: *prepared, command: run grouper }
  masker: { <<: *prepared, command: run masker }
  # At a stop it saves a checkpoint. Kafka, on which it depends through `prepare`, stops after it.
  trainer: { <<: *prepared, command: run trainer, shm_size: 1gb, stop_grace_period: 130s }
  evaluator: { <<: *prepared, command: run evaluator }

  gateway:
    <<: *prepared
    # Its own gateway.url is only what it tells the user.
    command: >-
      run gateway gateway.host=0.0.0.0 gateway.port=8400
      gateway.url=http://127.0.0.1:${GATEWAY_PORT:-8400}
    ports: ["127.0.0.1:${GATEWAY_PORT:-8400}:8400"]

  # Its key: `docker compose exec cli cat /data/current/admin.key`
  dashboard:
    <<: *prepared
    command: dashboard
    restart: unless-stopped
    ports: ["127.0.0.1:${DASHBOARD_PORT:-8500}:8500"]

volumes:
  kafka:
  data:
  models:
  logins:
