# GRPO on GSM8K, graded by math-verify.
#
#   miles train examples/gsm8k/recipe.yaml
#   miles train examples/gsm8k/recipe.yaml data.path=train.jsonl     # a local copy, with `question` and `answer`
#
# The 135M model runs on a CPU, and solves few of these. On a GPU, add model.path=Qwen/Qwen2.5-0.5B-Instruct
# rollout.prompts_per_step=32 rollout.max_new_tokens=512 eval.holdout=256 run.steps=200.
run:
  steps: 3
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: hf:openai/gsm8k:main@train
  prompt_key: question
  label_key: answer
rollout:
  prompts_per_step: 4
  samples_per_prompt: 8
  max_new_tokens: 128
reward:
  function: math
eval:
  holdout: 16
