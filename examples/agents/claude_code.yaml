# Claude Code works on a Harbor task, whose own test gives the reward.
#
#   bash scripts/setup.sh --claude-code
#   miles train examples/agents/claude_code.yaml
#
# This model cannot call tools, so every reward is 0: it shows the wiring on a CPU. To learn, name a model that can,
# such as Qwen/Qwen3-4B, raise max_new_tokens, and remove `command` to get Claude Code's own prompt and tools.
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
  harness: claude-code
  command: claude --bare --tools Read,Edit --system-prompt "You fix code."
  max_turns: 4
  env: [DISABLE_AUTO_COMPACT=1]
