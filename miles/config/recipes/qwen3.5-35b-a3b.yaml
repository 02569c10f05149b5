# The task of qwen3-4b with the text model of Qwen3.5-35B-A3B, on two nodes of 8 GPUs of 80 GB.
defaults:
  - qwen3-4b
  - _self_
model:
  path: Qwen/Qwen3.5-35B-A3B
  vision: none  # The task has no images.
algorithm:
  replay_routing: true
cluster:
  nodes: 2
