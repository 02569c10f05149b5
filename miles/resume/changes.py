"""What a resume may change, and the record of what it did: changes.jsonl, and the configs from before."""

import dataclasses
import logging
from typing import Any

from omegaconf import OmegaConf

from miles.config.saving import saved_values
from miles.config.schema import Config
from miles.errors import ConfigError
from miles.files import json_lines, stream_records, write_text
from miles.plan.plan import Plan
from miles.resume.branch import Branch, settled_recipe
from miles.resume.differences import Difference, Verdict, compare
from miles.resume.identity import Identity, format_1_digests, identify, identify_settings
from miles.resume.rosters import held_out_before, save_rosters
from miles.rundir.directory import NOT_SAVED, RunDirectory
from miles.secrecy import masked
from miles.tracking.scores import CHANGES

log = logging.getLogger(__name__)

_ORDER_KEYS = ("data.path", "data.shuffle", "run.seed")
_MODEL_KEYS = ("model.", "lora.")  # What a checkpoint's numbers and the KL reference rest on.


def resumed_config(directory: RunDirectory, config: Config) -> Config:
    """With what the run settled at its start: the template's date, and the commits of the model and the data."""
    saved = settled_recipe(config.run, directory)
    pins = saved.get("data.revisions")
    is_same_model = saved.get("model.path") == saved_values(config)["model"]["path"]
    return config.updated(
        {
            "model.revision": config.model.revision or (saved.get("model.revision") if is_same_model else None),
            "data.template_date": config.data.template_date or saved.get("data.template_date"),
            "data.revisions": (pins if isinstance(pins, dict) else {}) | config.data.revisions,
        }
    )


def check_settings(directory: RunDirectory, config: Config) -> None:
    """The part of `check_inputs` that reads no input."""
    if directory.has_begun:
        before = Identity.saved_in(directory)
        _refuse(directory, config, compare(before, identify_settings(config, before)))


def check_inputs(directory: RunDirectory, plan: Plan) -> list[Difference]:
    """Raises for what is refused, and returns the rest."""
    if not directory.has_begun:
        return []
    before = Identity.saved_in(directory)
    now = identify(plan, before)
    if directory.facts["format"] == 1:
        now = dataclasses.replace(now, digests=format_1_digests(plan, before))
    differences = compare(before, now)
    _refuse(directory, plan.config, differences)
    keeps_holdout = plan.config.eval.holdout and plan.config.eval.holdout == before.settings.get("eval.holdout")
    has_other_data = any(each.key == "data.path" for each in differences)
    if keeps_holdout and has_other_data and directory.last_step and not held_out_before(directory, plan.config):
        raise ConfigError(
            f"run.dir={directory.path} has format 1 and no samples of an evaluation, so only its old data tells which "
            "prompts it holds out. Resume it for a step with that data, and change the data after that."
        )
    return differences


def adopt(directory: RunDirectory, plan: Plan) -> None:
    """Makes the plan's config and inputs the run's, once what they change is on record."""
    differences, before = check_inputs(directory, plan), Identity.saved_in(directory)
    for each in differences:
        log.warning("Changed since step %d: %s", directory.last_step, each)
    if directory.last_step and (recorded := [each for each in differences if each.verdict >= Verdict.RECORDED]):
        _record(directory, before, recorded)
    facts = dataclasses.asdict(identify(plan, before)) | {"rosters": save_rosters(directory, plan.prompts)}
    directory.prepare(plan.config, facts)


def rewind_changes(directory: RunDirectory, step: int) -> list[dict[str, Any]]:
    """The changes of a run that goes on from `step`. Those that were made later now hold from there."""
    saved = list(stream_records(directory.path / CHANGES))
    changes = [each | {"step": min(each["step"], step)} for each in saved if step]
    if changes != saved:
        write_text(directory.path / CHANGES, json_lines(changes))
    return changes


def _refuse(directory: RunDirectory, config: Config, differences: list[Difference]) -> None:
    refused = [each for each in differences if each.verdict is Verdict.REFUSED]
    if (branch := Branch.asked_for(config.run)) and not branch.has_trained:  # People go back to change something.
        refused = [each for each in refused if each.key.startswith(_MODEL_KEYS)]
    if refused and not config.run.allow_changes:
        fix = "Undo that, name a new run.dir, or resume anyway with run.allow_changes=true."
        lines = [f"run.dir={directory.path} was started with other settings:", *(f"  {each}" for each in refused), fix]
        raise ConfigError("\n".join(lines))


def _record(directory: RunDirectory, before: Identity, differences: list[Difference]) -> None:
    changes = list(stream_records(directory.path / CHANGES))
    sections: dict[str, dict[str, Any]] = {}
    for key, value in before.settings.items():
        section, _, name = key.partition(".")
        sections.setdefault(section, {})[name] = value
    sections["run"] |= NOT_SAVED
    config = f"configs/before_change_{len(changes) + 1}.yaml"
    write_text(directory.path / config, masked(OmegaConf.to_yaml(sections)))
    change = {
        "step": directory.last_step,
        "differences": {each.key: each.text for each in differences},
        "earlier_config": config,
        "earlier_rosters": directory.facts.get("rosters"),
        "reorders": any(each.key in _ORDER_KEYS for each in differences),
    }
    write_text(directory.path / CHANGES, json_lines([*changes, change]))
