# GRPO on GSM8K with Qwen3-0.6B, on one GPU of 24 GB or more.
run:
  steps: 200
model:
  path: Qwen/Qwen3-0.6B
data:
  path: hf:openai/gsm8k:main@train
  prompt_key: question
  label_key: answer
  system_prompt: Reason step by step, and put your final answer in \boxed{}.
  chat_template_args:
    enable_thinking: false
rollout:
  prompts_per_step: 32
  samples_per_prompt: 8
  max_new_tokens: 1024
reward:
  function: math
eval:
  path: hf:openai/gsm8k:main@test
placement:
  trainer_devices: 1
slurm:
  gpus_per_node: 1
  cpus_per_node: 8
  args:
    mem: 64G
