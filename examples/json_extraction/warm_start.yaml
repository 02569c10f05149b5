# The first stage: SFT teaches the form of the reply. See README.md.
run:
  steps: 6
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
algorithm:
  name: sft
data:
  path: warm_start.jsonl
  system_prompt: Name and home city, as JSON.
rollout:
  prompts_per_step: 6
optim:
  lr: 5.0e-5
eval:
  holdout: 12
