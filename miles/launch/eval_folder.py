"""The folder that `miles eval` leaves: its scores and samples, its config, and which model it scored."""

import itertools
import json
import logging
import math
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from miles.config.saving import saved_values
from miles.files import new_folder, write_parts, write_text
from miles.job.evaluation import describe_evaluation
from miles.job.validation import Result
from miles.objects.expiry import hold_objects
from miles.plan.plan import Plan
from miles.plan.versions import installed_versions
from miles.resume.identity import weights_digest
from miles.rundir.journal import write_images
from miles.rundir.row_scores import SCORES, write_row_scores
from miles.rundir.sample_file import sample_lines
from miles.rundir.state import read_state
from miles.tracking.masking import mask_config

log = logging.getLogger(__name__)


class EvalFolder:
    """A new folder for one evaluation. `scores` are those of the sets that it has so far."""

    def __init__(self) -> None:
        self.path = new_folder("eval").absolute()
        self.scores: dict[str, float] = {}

    def describe(self, plan: Plan, checkpoint: Path | None, step: int) -> None:
        """The plan's model is an export of `checkpoint`, if there is one, and may not outlast the evaluation."""
        config = plan.config.updated({"run.dir": None} | ({"model.path": str(checkpoint)} if checkpoint else {}))
        # Such a variable is not set, so the recipe is refused until the value is given again.
        stand_ins = (f"${{oc.env:MILES_HIDDEN_{number}}}" for number in itertools.count(1))
        values = mask_config(saved_values(config), lambda text: text if "${oc.env:" in text else next(stand_ins))
        write_text(self.path / "config.yaml", OmegaConf.to_yaml(values))
        hold_objects(self.path)
        adapter = config.lora.path
        model = {
            "path": config.model.path,
            "revision": config.model.revision,
            "step": step if checkpoint else None,
            "trained_from": read_state(checkpoint)["config"]["model"] if checkpoint else None,
            "weights_digest": weights_digest(plan.model.folder),
            "adapter": {"path": adapter, "weights_digest": weights_digest(Path(adapter))} if adapter else None,
            "dtype": config.model.dtype,
            "versions": installed_versions(),
        }
        self._write("model.json", model)

    def add(self, name: str, result: Result) -> None:
        if result.groups:
            list(write_images(self.path, result.groups))
            write_parts(self.path / f"{name}.jsonl", sample_lines(result.groups))
        write_row_scores(self.path / SCORES / f"{name}.jsonl", result.rows)
        self.scores |= result.metrics
        self._write("scores.json", {key: each if math.isfinite(each) else None for key, each in self.scores.items()})
        log.info("%s", describe_evaluation(name, result.metrics))

    def _write(self, name: str, content: dict[str, Any]) -> None:
        write_text(self.path / name, json.dumps(content, indent=2) + "\n")
