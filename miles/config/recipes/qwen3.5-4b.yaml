# The task of qwen3-4b with the text model of Qwen3.5-4B, on one node of 8 GPUs of 80 GB.
defaults:
  - qwen3-4b
  - _self_
model:
  path: Qwen/Qwen3.5-4B
  vision: none  # The task has no images.
