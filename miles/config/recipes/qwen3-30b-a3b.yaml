# The task of qwen3-4b with a mixture of experts, on two nodes of 8 GPUs of 80 GB. Experts are divided within a node.
defaults:
  - qwen3-4b
  - _self_
model:
  path: Qwen/Qwen3-30B-A3B
algorithm:
  replay_routing: true
trainer:
  tp: 1
  ep: 8
  recompute: true
engine:
  tp: 4
cluster:
  nodes: 2
