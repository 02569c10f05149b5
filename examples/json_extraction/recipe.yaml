# The second stage: GRPO teaches which of a note's two cities is meant. See README.md.
#
#   miles train examples/json_extraction/warm_start.yaml run.dir=runs/json-sft
#   miles train examples/json_extraction/recipe.yaml model.path=runs/json-sft/hf
run:
  steps: 12
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: train.jsonl
  system_prompt: Name and home city, as JSON.
rollout:
  prompts_per_step: 4
  samples_per_prompt: 8
  max_new_tokens: 16
reward:
  function: reward.py:reward
optim:
  lr: 1.0e-5
eval:
  path: test.jsonl
