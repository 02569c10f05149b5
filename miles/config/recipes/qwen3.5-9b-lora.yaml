# The task of qwen3-4b with an adapter on the text model of Qwen3.5-9B, on one GPU of 80 GB.
defaults:
  - qwen3-4b
  - _self_
model:
  path: Qwen/Qwen3.5-9B
  vision: none  # The task has no images.
lora:
  rank: 16
rollout:
  prompts_per_step: 8
slurm:
  gpus_per_node: 1
