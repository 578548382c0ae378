"""The gateway: OpenAI's and Anthropic's APIs in front of the policy, recording what it samples."""
