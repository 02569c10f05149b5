# The quick start, generating while it trains. The trainer and the engine each have a device.
#
#   miles train examples/fully_async/recipe.yaml
defaults:
  - quickstart
  - _self_
rollout:
  mode: async
  target_lag: 1
  max_off_policy_steps: 4
  filter: varied_rewards  # A group with equal rewards has no gradient, so another takes its place.
  hooks:
    - hooks.py:Staleness
placement:
  mode: split
