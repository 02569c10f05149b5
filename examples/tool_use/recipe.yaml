# A model learns to use a calculator, over several turns.
#
#   miles train examples/tool_use/recipe.yaml
defaults:
  - quickstart
  - _self_
data:
  system_prompt: "You have a calculator. Write the sum with an equals sign, as in 2 + 3 =, and it gives the result. Then state your answer."
rollout:
  generate: calculator.py:episode
