"""Turn a checkpoint of any layout into Hugging Face safetensors."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="RUN/checkpoints/step_N, or a run's folder for its newest")
    parser.add_argument("output", nargs="?", help="a new folder; by default RUN/hf_step_N")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="by default, the run's model.dtype")
    parser.add_argument("--base", help="the model that the run started from, if it has moved")


def run(arguments: argparse.Namespace) -> None:
    from miles.rundir.export import export
    from miles.rundir.state import find_checkpoint

    checkpoint = find_checkpoint(arguments.checkpoint, "miles export")
    target = Path(arguments.output or checkpoint.parent.parent / f"hf_{checkpoint.name}").expanduser().absolute()
    export(checkpoint, target, arguments.dtype, arguments.base)
    print(target)
