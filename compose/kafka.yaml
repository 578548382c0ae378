# One Apache Kafka node, broker and controller at once, and a UI for it. compose.yaml extends these.

x-quiet: &quiet
  attach: false # `docker compose logs` still has their output
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: { driver: local } # which rotates its files

services:
  broker:
    <<: *quiet
    image: apache/kafka:4.3.1
    user: appuser
    ports: ["127.0.0.1:${KAFKA_PORT:-9092}:9092"]
    volumes:
      - kafka:/var/lib/kafka/data
      # The image adds the variables below to the server.properties there, which has the password.
      - logins:/mnt/shared/config:ro
    stop_grace_period: 30s
    healthcheck:
      # The port opens once the broker serves. Kafka's own tools would start a JVM each time.
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/19092"]
      interval: 3s
      timeout: 3s
      retries: 5
      start_period: 2m
    environment:
      KAFKA_HEAP_OPTS: -Xms96m -Xmx512m
      CLUSTER_ID: cm9sbHN0cmVhbS1rYWZrYQ
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      # A client is told the address of the listener by which it came in.
      KAFKA_LISTENERS: SERVICES://:19092,HOST://:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: SERVICES://kafka:19092,HOST://127.0.0.1:${KAFKA_PORT:-9092}
      KAFKA_INTER_BROKER_LISTENER_NAME: SERVICES
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_TRANSACTION_STATE_LOG_NUM_PARTITIONS: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_MIN_ISR: 1
      KAFKA_LOG_CLEANER_DEDUPE_BUFFER_SIZE: 16777216
      KAFKA_LOG_FLUSH_INTERVAL_MESSAGES: 1 # so that a power cut loses nothing acknowledged
      # Deleted records leave the disk within seconds.
      KAFKA_LOG_RETENTION_CHECK_INTERVAL_MS: 2000
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0

  ui:
    <<: *quiet
    image: kafbat/kafka-ui:v1.5.0
    user: 1000:1000 # the owner of the logins
    volumes: ["logins:/logins:ro"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8080/actuator/health"]
      interval: 10s
      timeout: 5s
      retries: 3
      start_period: 2m
    environment:
      JAVA_OPTS: -Xmx256m
      AUTH_TYPE: LOGIN_FORM
      SPRING_CONFIG_ADDITIONAL_LOCATION: file:/logins/ui.properties # both passwords
      KAFKA_CLUSTERS_0_NAME: rollstream
      KAFKA_CLUSTERS_0_BOOTSTRAPSERVERS: kafka:19092
      KAFKA_CLUSTERS_0_PROPERTIES_SECURITY_PROTOCOL: SASL_PLAINTEXT
      KAFKA_CLUSTERS_0_PROPERTIES_SASL_MECHANISM: PLAIN
      KAFKA_CLUSTERS_0_PROPERTIES_SASL_JAAS_CONFIG: $${rollstream.jaas}
      KAFKA_CLUSTERS_0_READONLY: "true" # a write can steer the run
      # It would serve metrics with no login. Their block needs a type; without a port, JMX is off.
      KAFKA_CLUSTERS_0_METRICS_PROMETHEUSEXPOSE: "false"
      KAFKA_CLUSTERS_0_METRICS_TYPE: JMX
      MANAGEMENT_ENDPOINTS_WEB_EXPOSURE_INCLUDE: health
      GITHUB_RELEASE_INFO_ENABLED: "false"
      LOGGING_LEVEL_IO_KAFBAT_UI: INFO
