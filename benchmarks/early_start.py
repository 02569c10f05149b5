"""A sync step in which the trainer starts early, against one in which it waits for the whole batch.

    python -m benchmarks.early_start

The stack is real, with one trainer device and one engine device. The model is so small that each has one core either
way, as each would have its own GPU. Its shape makes generation take about as long as training.
Its weights are set so that a reply's length is log-normal, around a median that is log-normal among the prompts.
"""

import json
import math
import statistics
import tempfile
from pathlib import Path

import torch

from tests.support.models import save_tensors, saved_tensors, write_model
from tests.support.runs import train
from tests.support.tasks import PLUGINS

GROUPS, SAMPLES, STEPS = 32, 4, 4
MEDIAN, AMONG_PROMPTS, WITHIN_A_PROMPT, LONGEST = 32, 0.9, 0.5, 511
SHAPE = {"hidden_size": 384, "intermediate_size": 1280, "num_hidden_layers": 4, "max_position_embeddings": 1024}
END, FIRST_PROMPT = 2, 8
FIRST_COUNT = FIRST_PROMPT + GROUPS


def write_counting_model(folder):
    """A reply's first token draws its length. Each later one counts down, as either of two ids."""
    write_model(folder, vocab_size=FIRST_COUNT + 2 * LONGEST, noise=0, tie_word_embeddings=False, **SHAPE)
    tensors, width = saved_tensors(folder), SHAPE["hidden_size"]
    embedding, head = (tensors[name].zero_() for name in ("model.embed_tokens.weight", "lm_head.weight"))
    embedding[:FIRST_PROMPT, -1], head[:FIRST_COUNT, :GROUPS] = 100, -10
    embedding[FIRST_PROMPT:FIRST_COUNT, :GROUPS] = 100 * torch.eye(GROUPS)  # So large that the layers change little.
    quantiles = [statistics.NormalDist().inv_cdf((n + 0.5) / GROUPS) for n in range(GROUPS)]
    medians = math.log(MEDIAN) + AMONG_PROMPTS * torch.tensor(quantiles)

    def digits(count):
        return [GROUPS + count % 32, GROUPS + 32 + count // 32]

    head[END, digits(1)] = 4
    for count in range(1, LONGEST + 1):
        ids = slice(FIRST_COUNT + 2 * count - 2, FIRST_COUNT + 2 * count)
        embedding[ids, digits(count)], head[ids, digits(count + 1)] = 100, 4
        density = -((math.log(count) - medians) / WITHIN_A_PROMPT).square() / 2 - math.log(count)
        head[ids, :GROUPS] = density / math.sqrt(width)
    save_tensors(folder, tensors)
    return folder


def main():
    names = "`trainer.early_start`", "Step, s", "Waiting for samples", "Training", "Parts", "Speed-up"
    print(f"| {' | '.join(names)} |\n|---|{'--:|' * (len(names) - 1)}")
    with tempfile.TemporaryDirectory() as scratch:
        prompts, baseline = Path(scratch, "prompts.jsonl"), None
        prompts.write_text("".join(json.dumps({"prompt": f"t4 t{FIRST_PROMPT + n}"}) + "\n" for n in range(GROUPS)))
        settings = {
            "model.path": write_counting_model(Path(scratch, "model")),
            "data.path": prompts,
            "data.apply_chat_template": False,
            "reward.function": f"{PLUGINS}:varied",
            "rollout.prompts_per_step": GROUPS,
            "rollout.samples_per_prompt": SAMPLES,
            "rollout.max_new_tokens": LONGEST + 1,
            "placement.mode": "split",
            "run.steps": STEPS,
            "run.device": "cpu",
        }
        for start in "never", "repeatable", "eager":
            run = train(Path(scratch, start), settings | {"trainer.early_start": start})
            keys = "time/step", "time/rollout", "time/train", "train/parts"
            step, *rest = (statistics.fmean(record[key] for record in run.steps[1:]) for key in keys)
            baseline = baseline or step
            cells = " | ".join(f"{each:.1f}" for each in (step, *rest))
            print(f"| `{start}` | {cells} | {baseline / step:.2f}x |", flush=True)
        lengths = [len(row["response_ids"]) for step in range(2, STEPS + 1) for row in run.samples(step)]
        print(f"\nReplies had a median of {statistics.median(lengths):g} tokens, and at most {max(lengths)}.")


if __name__ == "__main__":
    main()
