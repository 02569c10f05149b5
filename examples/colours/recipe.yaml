# Names a shape's colour from the pixels alone: every prompt has the same words. Make its inputs first:
#     python examples/colours/make_inputs.py examples/colours/made
run:
  steps: 40
model:
  path: made/model
data:
  path: made/train.jsonl
reward:
  function: reward.py:reward
rollout:
  prompts_per_step: 8
  samples_per_prompt: 16
  max_new_tokens: 2
optim:
  lr: 1e-3
eval:
  path:
    test: made/test.jsonl
    shuffled: made/shuffled.jsonl
  every: 10
