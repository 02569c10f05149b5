# The same run as qwen3-4b, fully async: half of the GPUs train while the others generate.
defaults:
  - qwen3-4b
  - _self_
rollout:
  mode: async
  target_lag: 2
placement:
  mode: split
