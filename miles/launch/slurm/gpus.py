"""Which GPUs a job will get, as far as a login node can tell."""

import re
import subprocess
from collections.abc import Iterable

from miles.config.slurm import SlurmConfig
from miles.devices.cards import Card, find_card
from miles.plan.hardware import read_card

_SINFO_S = 20


def expected_card(slurm: SlurmConfig) -> Card | None:
    """`slurm.gpu`, or the kind that the job asks for, or the only kind in its partition."""
    if slurm.gpu:
        return read_card(f"slurm.gpu={slurm.gpu}", slurm.gpu)
    asked = [str(slurm.args.get(name) or "") for name in ("gres", "gpus_per_node", "gpus-per-node", "constraint")]
    features = (feature for text in asked for feature in re.split(r"[|&,]", text))
    if cards := {card for each in features if (card := find_card(each)) and (card.name or each.startswith("gpu:"))}:
        return _only(cards)
    return _only(map(find_card, _partition_kinds(slurm.args.get("partition") or slurm.partition)))


def _only(cards: Iterable[Card | None]) -> Card | None:
    distinct = set(cards)
    return distinct.pop() if len(distinct) == 1 else None


def _partition_kinds(partition: str | None) -> list[str]:
    """The types in its nodes' `gpu:TYPE:COUNT`. sinfo marks the default partition with a star."""
    try:
        listed = subprocess.run(
            ["sinfo", "--noheader", "--format=%P %G"], capture_output=True, text=True, timeout=_SINFO_S
        )
    except (OSError, subprocess.SubprocessError):
        return []
    kinds = []
    for name, _, resources in (line.partition(" ") for line in listed.stdout.splitlines()):
        is_asked_for = name.removesuffix("*") in str(partition).split(",") if partition else name.endswith("*")
        if is_asked_for:
            kinds += re.findall(r"\bgpu:([^:,(]+)", resources)
    return kinds
