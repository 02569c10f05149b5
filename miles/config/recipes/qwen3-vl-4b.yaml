# GRPO on geometry problems with diagrams, with Qwen3-VL-4B and its tower frozen, on one node of 8 GPUs of 80 GB.
defaults:
  - qwen3-4b
  - _self_
run:
  steps: 200
model:
  path: Qwen/Qwen3-VL-4B-Thinking
data:
  path: hf:hiyouga/geometry3k@train
  prompt_key: problem
  label_key: answer
