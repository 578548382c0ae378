"""The gateway: OpenAI's and Anthropic's APIs in front of the policy, recording what it samples.

A request goes from `gateway` and `completion_routes` through one of the `dialects` into an
`exchange`, which finds its conversation by `matching`. The `sampler` or `forwarding` answers it,
and the exchange writes the turn to the `turn_log`, from which the `conversation_store` is built.
`ratings` come by `rl_routes`, and the `finalizer` publishes a rated conversation as a trajectory.

If `turns` has several partitions, `placement` says where a conversation lies, and a gateway reads
its `share` of them. `shared_routing` puts `questions` to its `peers`, and has a request that
belongs to one of them passed on by `relay`.
"""
