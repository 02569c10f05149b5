# The same through Anthropic's client, which needs `pip install anthropic`.
#
#   miles train examples/agents/anthropic.yaml
defaults:
  - recipe
  - _self_
agent:
  command: python anthropic_agent.py
