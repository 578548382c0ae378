# What all of Rollstream's own containers have in common. compose.yaml extends these.

services:
  container:
    build:
      context: ..
      dockerfile: compose/Dockerfile
      args:
        PACKAGES: ${PACKAGES:-openai}
    init: true # rewards and agents leave processes to be reaped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging: { driver: local } # which rotates its files
    env_file:
      - { path: ../.env, required: false }
    volumes:
      - { type: bind, source: .., target: /project, read_only: true }
      - data:/data
      - models:/models
      - logins:/logins:ro
    environment:
      ROLLSTREAM_KAFKA_PROPERTIES: /logins/services.properties
    labels:
      # With another value, `up` replaces the container.
      rollstream.recipe: ${RECIPE:-} ${ARGS:-}

  role:
    extends: container
    # A role that has no work exits with 0, and run.restarts ends a crash loop.
    restart: on-failure
    stop_grace_period: 20s
    healthcheck:
      test: [CMD-SHELL, "find $$ROLLSTREAM_HEALTH_FILE -newermt '15 seconds ago' | grep -q ."]
      interval: 5s
      timeout: 5s
      retries: 3
      start_period: 10m
