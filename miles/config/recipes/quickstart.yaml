# GRPO on a 135M model, in a few minutes on two CPU cores.
# The model learns to give a sum at once, where it used to start a preamble and run out of tokens.
run:
  steps: 15
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: builtin:addition/train
rollout:
  prompts_per_step: 4
  samples_per_prompt: 8
  max_new_tokens: 12
reward:
  function: last_number
optim:
  lr: 1.0e-5
eval:
  path: builtin:addition/test
