"""The three speed workloads, and the reward that both sides are timed with.

The peer's environment imports this file too, so it needs only the standard library.
"""

import json
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from miles.sample import Sample

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = 64
SHOTS = 2


class Shape(NamedTuple):
    prompts_per_step: int
    samples_per_prompt: int
    max_new_tokens: int


SHAPES = {
    "short": Shape(4, 8, 12),
    "long_prompt": Shape(2, 8, 24),
    "long_reply": Shape(2, 8, 128),
}


def coin(response: str) -> float:
    """0 or 1 by the reply's checksum: nearly every group has a gradient, so no work is skipped."""
    return float(zlib.crc32(response.encode()) & 1)


def reward(sample: "Sample") -> float:
    return coin(sample.response)


def alternating(sample: "Sample") -> float:
    """Gives every group a gradient, whatever the replies' text."""
    return float(sample.index % 2)


def read_gsm8k(path: Path) -> list[dict[str, str]]:
    needed = ROWS * (1 + SHOTS)
    rows = [json.loads(line) for line in path.read_text("utf-8").splitlines()[:needed]]
    if len(rows) < needed or not all(isinstance(row, dict) and {"question", "answer"} <= row.keys() for row in rows):
        raise ValueError(f'expected at least {needed} JSON lines, each with "question" and "answer"')
    return rows


def questions(name: str, gsm8k: list[dict[str, str]]) -> list[str]:
    if name == "short":
        return [f"What is {1 + i % 19} + {1 + 7 * i % 20}?" for i in range(ROWS)]
    if name == "long_reply":
        return [row["question"] for row in gsm8k[:ROWS]]

    def with_shots(i: int) -> str:  # Each prompt has its own shots: only a group shares a prefix.
        shots = gsm8k[ROWS + SHOTS * i :][:SHOTS]
        solved = "".join(f"Q: {shot['question']}\nA: {shot['answer']}\n\n" for shot in shots)
        return f"{solved}Q: {gsm8k[i]['question']}"

    return [with_shots(i) for i in range(ROWS)]


def write(name: str, gsm8k: list[dict[str, str]], directory: Path) -> Path:
    path = directory / f"{name}.jsonl"
    rows = ({"prompt": [{"role": "user", "content": q}], "label": ""} for q in questions(name, gsm8k))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    return path
