# Codex works on a Harbor task, whose own test gives the reward.
#
#   bash scripts/setup.sh --codex
#   miles train examples/agents/codex.yaml
#
# This model cannot call tools, so every reward is 0: it shows the wiring on a CPU. To learn, name a model that can,
# such as Qwen/Qwen3-4B, raise max_new_tokens, and remove `command` to get Codex's own prompt.
run:
  steps: 2
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: tasks
rollout:
  prompts_per_step: 1
  samples_per_prompt: 2
  max_new_tokens: 32
agent:
  harness: codex
  command: codex -c instructions="You fix code." -c skills.include_instructions=false
  max_turns: 4
