# An environment of verifiers 0.4, run as an agent program. See docs/verifiers.md.
#
#   miles train examples/verifiers/recipe.yaml
run:
  steps: 5
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: tasks.jsonl
agent:
  # A file that the command names is one that the sandbox sees, and that a resume compares.
  command: .venv-verifiers/bin/python bridge.py env.toml sums.py
  max_concurrent: 4
rollout:
  prompts_per_step: 2
  samples_per_prompt: 4
  max_new_tokens: 12
reward:
  function: reward.py:reward
optim:
  lr: 1.0e-5
