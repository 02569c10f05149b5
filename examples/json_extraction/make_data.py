"""Writes the example's data: made-up notes, each with a person's name and the city that they live in now.

python make_data.py [FOLDER]
"""

import itertools
import json
import random
import sys
from pathlib import Path

NAMES = "Anna Ben Carl David Emma Frank Grace Henry Jack Kate Laura Mark Paul Rose Sam Tom".split()  # noqa: SIM905
CITIES = "Berlin Boston Cairo Chicago Dublin London Madrid Moscow Paris Rome Sydney Tokyo".split()  # noqa: SIM905
# The warm start sees one city in a note, so it learns the form and not which city is meant.
PLAIN = ["{name} lives in {city}.", "{city} is home to {name}.", "{name} has a flat in {city}."]
TRICKY = [
    "{name} left {other} for {city}.",
    "{name} moved to {city} from {other}.",
    "{name} was born in {other} and lives in {city}.",
    "{name} is visiting {other} but lives in {city}.",
]


def write(path, forms, facts):
    with path.open("w", encoding="utf-8") as file:
        for form, (name, city, other) in zip(itertools.cycle(forms), facts):
            note = form.format(name=name, city=city, other=other)
            file.write(json.dumps({"prompt": note, "label": {"name": name, "city": city}}) + "\n")


def main(folder):
    """No name and city come together in two files."""
    rng = random.Random(0)
    pairs = rng.sample(list(itertools.product(NAMES, CITIES)), len(NAMES) * len(CITIES))
    facts = [(name, city, rng.choice([each for each in CITIES if each != city])) for name, city in pairs]
    write(folder / "warm_start.jsonl", PLAIN, facts[:48])
    write(folder / "test.jsonl", TRICKY, facts[48:96])
    write(folder / "train.jsonl", TRICKY, facts[96:])


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent)
