# From your own CSV and reward to a trained model. File names are relative to this recipe.
#
#   miles plan  examples/own_data/recipe.yaml     # shows a rendered prompt, and tries the reward
#   miles train examples/own_data/recipe.yaml
#
# The tickets are made up, and model-labelled. In one run, accuracy on the 12 held-out ones went from 0% to 67%.
run:
  steps: 20
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: tickets.csv
  prompt_template: "Ticket: {ticket}\nIs it about billing, shipping or login? Reply with that one word."
  label_key: team
rollout:
  prompts_per_step: 6
  samples_per_prompt: 16
  max_new_tokens: 3
reward:
  function: reward.py:reward
optim:
  lr: 1.0e-5
eval:
  holdout: 0.25
