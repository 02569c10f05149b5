# Three turns against an OpenEnv server: the first move finds a code, which the last must give. See docs/openenv.md.
#
#   .venv-openenv/bin/python examples/openenv/server.py &
#   miles train examples/openenv/recipe.yaml
run:
  steps: 12
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  system_prompt: Answer in one word.
openenv:
  url: http://127.0.0.1:8000
  observe: door.py:observe
  act: door.py:act
  invalid_reward: 0
rollout:
  prompts_per_step: 4
  samples_per_prompt: 8
  max_new_tokens: 10
  temperature: 0.7
optim:
  lr: 1.0e-5
eval:
  path: seeds:64
