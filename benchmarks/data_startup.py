"""The time and the peak memory that a large prompt file adds to start-up. Each case runs in a new process."""

import argparse
import csv
import itertools
import json
import multiprocessing
import random
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from miles.config.inputs import DataConfig, RewardConfig
from miles.data import PromptOrder, load_prompts, load_tokenizer
from miles.models import find_model
from miles.rewards import Grader

FORMATS = ["jsonl", "json", "csv", "parquet", "messages.jsonl", "messages.parquet"]
SENTENCES = [
    "A baker sells {} loaves every morning and keeps the rest for the afternoon.",
    "Each of the {} children in the class brings two friends to the picnic.",
    "The train leaves with {} passengers and picks up more at every station.",
    "Last year the farm harvested {} baskets of apples, pears and plums.",
]


def records(rows: int) -> Iterator[dict[str, Any]]:
    """Word problems of about GSM8K's length: one to five sentences and a question."""
    rng = random.Random(0)
    for row in range(rows):
        story = " ".join(sentence.format(rng.randrange(1000)) for sentence in rng.choices(SENTENCES, k=row % 5 + 1))
        yield {"prompt": f"{story} How many in all?", "label": str(row), "source": "generated"}


def write(file: Path, rows: int) -> None:
    stream = records(rows)
    if "messages" in file.name:
        stream = (record | {"prompt": [{"role": "user", "content": record["prompt"]}]} for record in stream)
    if file.suffix == ".parquet":
        import pyarrow.parquet

        return pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(stream)), file)
    with file.open("w", newline="") as out:
        if file.suffix == ".csv":
            csv.writer(out).writerows(itertools.chain([["prompt", "label", "source"]], map(dict.values, stream)))
        elif file.suffix == ".json":
            out.write("[" + ",\n".join(map(json.dumps, stream)) + "]")
        else:
            out.writelines(json.dumps(record) + "\n" for record in stream)


def memory_mib(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def measure(file: Path, model: Path, limit: int) -> str:
    tokenizer = load_tokenizer(model)
    check = Grader(RewardConfig(function="math")).check_record
    before, started = memory_mib("VmRSS"), time.perf_counter()
    config = DataConfig(path=str(file))
    prompts = load_prompts(config, tokenizer, max_prompt_tokens=limit, vocab_size=len(tokenizer), check=check)
    PromptOrder(prompts, seed=0, shuffle=True).at(0)
    seconds = time.perf_counter() - started
    return f"{seconds:.1f} s, {memory_mib('VmHWM') - before:.0f} MiB, {prompts.dropped} dropped"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--formats", nargs="+", default=["jsonl"], choices=FORMATS)
    parser.add_argument("--max-prompt-tokens", type=int, nargs="+", default=[1024])
    args = parser.parse_args()
    model = find_model(args.model)[0].folder
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:
        for rows, suffix in itertools.product(args.rows, args.formats):
            file = Path(folder, f"prompts.{suffix}")
            fresh.submit(write, file, rows).result()
            for limit in args.max_prompt_tokens:
                result = fresh.submit(measure, file, model, limit).result()
                print(f"{rows} rows of {suffix} ({file.stat().st_size >> 20} MiB), limit {limit}: {result}", flush=True)


if __name__ == "__main__":
    main()
