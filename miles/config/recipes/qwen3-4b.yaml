# GRPO on competition maths with Qwen3-4B, thinking. The trainer and the engines share 8 GPUs of 80 GB.
run:
  steps: 500
model:
  path: Qwen/Qwen3-4B
data:
  path: hf:open-r1/DAPO-Math-17k-Processed:en@train
  label_key: solution
  system_prompt: Reason step by step, and put your final answer in \boxed{}.
  max_prompt_tokens: 2048
rollout:
  prompts_per_step: 32
  samples_per_prompt: 8
  max_new_tokens: 8192
reward:
  function: math
eval:
  holdout: 256
  temperature: 0.6  # Greedy decoding makes a thinking Qwen3 repeat itself.
  top_p: 0.95
slurm:
  gpus_per_node: 8
