# The task of qwen3-4b with GLM-4.7-Flash, on two nodes of 8 GPUs of 80 GB.
defaults:
  - qwen3-4b
  - _self_
model:
  path: zai-org/GLM-4.7-Flash
algorithm:
  replay_routing: true
cluster:
  nodes: 2
