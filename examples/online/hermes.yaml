# The Hermes agent, with the gateway of examples/online.yaml as its model:
#
#   export ROLLSTREAM_KEY=$(rollstream key online hermes) HERMES_HOME=~/.hermes-rollstream
#   mkdir -p $HERMES_HOME && cp examples/online/hermes.yaml $HERMES_HOME/config.yaml
#   hermes chat -q "Hello"

model:
  provider: custom
  default: policy # any name will do
  base_url: http://127.0.0.1:8400/v1
  api_key: ${ROLLSTREAM_KEY}
  # Hermes refuses to start with less. The example's model has only 8,192, so keep chats short.
  context_length: 64000

platform_toolsets:
  cli: [file] # the default tools do not fit in 8,192 tokens

# Hermes' own requests, for titles and reviews, would be recorded among your conversations.
auxiliary:
  title_generation:
    enabled: false
memory:
  nudge_interval: 0
skills:
  creation_nudge_interval: 0

model_catalog:
  enabled: false
