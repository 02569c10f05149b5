"""How often a built-in reward agrees with the labels of GSM8K's example solutions, graded by the real workers.

The file is grade_school_math/data/example_model_solutions.jsonl of github.com/openai/grade-school-math.
"""

import argparse
import asyncio
import json
import time
from collections.abc import Iterator
from pathlib import Path

from miles import Sample
from miles.config.inputs import RewardConfig
from miles.rewards import Grader


def labelled_samples(file: Path) -> Iterator[Sample]:
    for line in file.read_text(encoding="utf-8").splitlines():
        record = json.loads(line)
        # This file ends its references with `A: 18`, where GSM8K's own files have `#### 18`.
        label = "\n#### ".join(record["ground_truth"].rsplit("\nA: ", 1))
        for entry in record.values():
            if isinstance(entry, dict):
                yield Sample(record["question"], label, {"right": entry["is_correct"]}, response=entry["solution"])


async def grade(function: str, samples: list[Sample]) -> None:
    async with Grader(RewardConfig(function=function)) as grader:
        await grader.score(samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--reward", default="math")
    args = parser.parse_args()
    samples = list(labelled_samples(args.file))
    started = time.perf_counter()
    asyncio.run(grade(args.reward, samples))
    seconds = time.perf_counter() - started
    wrong = [sample for sample in samples if sample.reward != sample.metadata["right"]]
    for sample in wrong:
        print(f"label {sample.label.split()[-1]}, reward {sample.reward}: {sample.error or sample.response[-90:]!r}")
    agreed = len(samples) - len(wrong)
    print(f"{args.reward}: agrees on {agreed} of {len(samples)} ({agreed / len(samples):.2%}) in {seconds:.1f} s")


if __name__ == "__main__":
    main()
