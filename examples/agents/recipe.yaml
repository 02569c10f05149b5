# The quick start's sums, answered by an agent program that uses OpenAI's client.
#
#   miles train examples/agents/recipe.yaml
defaults:
  - quickstart
  - _self_
run:
  steps: 5
rollout:
  samples_per_prompt: 4
agent:
  command: python openai_agent.py
eval:
  path: null
