# The task of qwen3-4b with gpt-oss-20b, dequantized to bfloat16, on one node of 8 GPUs of 80 GB.
defaults:
  - qwen3-4b
  - _self_
model:
  path: openai/gpt-oss-20b
algorithm:
  replay_routing: true
