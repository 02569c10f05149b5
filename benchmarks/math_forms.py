"""How `math` grades reference solutions in three forms, against their own labels and against those of other problems.

The file is JSON lines with `solution` and `answer`, as test.jsonl of huggingface.co/datasets/HuggingFaceH4/MATH-500.
"""

import argparse
import json
import re
from pathlib import Path

from miles import Sample
from miles.rewards.builtin import grade


def unboxed(solution: str) -> tuple[str, str]:
    """The solution with its boxes made plain groups, and what the last one held."""
    start = [*re.finditer(r"\\(?:boxed|fbox) ?\{", solution)][-1].end()
    depth = 1
    for token in re.finditer(r"\\.|[{}]", solution[start:]):
        depth += (token[0] == "{") - (token[0] == "}")
        if not depth:
            return re.sub(r"\\(?:boxed|fbox)", "", solution), solution[start : start + token.start()]
    raise ValueError(f"the last box never closes in {solution!r}")


def forms(solution: str) -> dict[str, str]:
    working, answer = unboxed(solution)
    return {
        "boxed": solution,
        "tags": f"{working}\n<answer>{answer}</answer>",
        "marker": f"{working}\nAnswer: {answer}",
    }


def matches(reply: str, label: str) -> bool:
    return grade("math", Sample("", label, response=reply)) == 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--others", type=int, default=20, help="how many of the following labels each solution meets")
    args = parser.parse_args()
    records = [json.loads(line) for line in args.file.read_text(encoding="utf-8").splitlines()]
    labels = [record["answer"] for record in records]
    replies = [forms(record["solution"]) for record in records]
    for form in replies[0]:
        right = tried = 0
        crossed = []
        for index, (reply, label) in enumerate(zip(replies, labels, strict=True)):
            if matches(reply[form], label):
                right += 1
            else:
                print(f"  missed {label!r} in {reply[form][-90:]!r}")
            others = [other for other in (labels[index + 1 :] + labels[:index])[: args.others] if other != label]
            tried += len(others)
            crossed += [(label, other) for other in others if matches(reply[form], other)]
        # Two labels may be one value in two spellings, so these are for reading.
        for label, other in sorted(set(crossed)):
            print(f"  {label}  also matches  {other}")
        print(f"{form}: {right} of {len(labels)} right, and {len(crossed)} of {tried} other labels matched")


if __name__ == "__main__":
    main()
