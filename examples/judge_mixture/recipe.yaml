# Two sources: sums, which a built-in checks, and small talk, which a judge grades.
#
#   cd examples/judge_mixture
#   python with_judge.py HuggingFaceTB/SmolLM2-135M-Instruct miles train recipe.yaml
#
# with_judge.py serves the judge on the CPU, and sets JUDGE_URL and JUDGE_KEY. Set them yourself for another server.
# The prompts are made up, and model-written. In one run, on 12 held-out prompts of each source, right sums went from
# 50% to 100%, and replies that the judge calls positive from 42% to 83%.
run:
  steps: 12
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path:
    - {name: maths, path: sums.jsonl, prompt_key: problem, reward: math}
    - {name: style, path: chat.jsonl, reward: judge}
reward:
  judge_url: ${oc.env:JUDGE_URL}
  judge_key: ${oc.env:JUDGE_KEY}
  judge_model: HuggingFaceTB/SmolLM2-135M-Instruct
  # A judge this small can tell a happy reply from a sad one, and little else. Its grades shift with the rubric's wording.
  rubric: Grade the sentiment of the reply. If it is happy, the grade is positive.
  judge_scale: [negative, positive]
  judge_explains: false
rollout:
  prompts_per_step: 4
  samples_per_prompt: 8
  max_new_tokens: 12
optim:
  lr: 1.0e-5
eval:
  holdout: 0.25
