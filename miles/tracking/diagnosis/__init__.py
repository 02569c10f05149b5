"""Names the usual causes of a run that does not learn, from its metrics and its config."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from miles.config.load import leaves
from miles.files import stream_records
from miles.tracking.diagnosis.causes import find_causes
from miles.tracking.diagnosis.finding import Finding
from miles.tracking.diagnosis.held_out import held_out_falls
from miles.tracking.diagnosis.history import History
from miles.tracking.masking import read_masked
from miles.tracking.scores import CHANGES

__all__ = ["Finding", "diagnose", "diagnose_run", "warn_of_findings"]

log = logging.getLogger(__name__)


def diagnose(records: Iterable[Mapping[str, Any]], settings: Mapping[str, Any], changed_at: int = 0) -> list[Finding]:
    """`records` are the lines of metrics.jsonl, and `settings` the config by dotted key.

    Only what came after step `changed_at` counts.
    """
    if settings.get("run.replay_from"):  # Its samples are another run's, and no key of its own changes them.
        return []
    history = History(records, settings, changed_at)
    return [*find_causes(history), *held_out_falls(history)]


def diagnose_run(folder: Path) -> list[Finding]:
    settings = dict(leaves(read_masked(folder / "config.yaml")))
    changed_at = max((change["step"] for change in stream_records(folder / CHANGES)), default=0)
    return diagnose(stream_records(folder / "metrics.jsonl"), settings, changed_at)


def warn_of_findings(folder: Path) -> None:
    """As a run ends. An error here must not replace its result."""
    try:
        findings = diagnose_run(folder)
    except Exception as error:
        log.warning("The run could not be diagnosed, which does not affect its result: %s", error)
        return
    for each in findings:
        log.warning("%s.\n        %s\n        %s", each.title, each.evidence, each.fix)
