"""All that decides what a run learns and how it is scored, in a form that a resume can compare."""

import copy
import functools
import hashlib
import json
import secrets
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from miles.config.entries import entry_title
from miles.config.environment import at, key_of
from miles.config.load import leaves
from miles.config.paths import map_files, placeless
from miles.config.saving import saved_values
from miles.config.schema import Config
from miles.files import file_digest, joined_digest
from miles.models import ModelSpec
from miles.models.folder import PROCESSOR_FILES, SIDE_FILES, weight_names
from miles.plan.plan import Plan
from miles.plugins import plugin_digest, plugin_module
from miles.resume.imports import helper_files
from miles.resume.sources import entry_digests
from miles.rundir.directory import RunDirectory

_READERS = 16
_weights_read: dict[str, str] = {}  # By `_signature`, so that a resume does not read them again.


@dataclass(frozen=True)
class Identity:
    """A run's settings and the digests of its inputs.

    `settings` are the saved config by dotted key, and `digests` the inputs' contents by `KEY` or `KEY (PART)`.
    `environment` has two salted hashes for each key that reads a variable: of its value, and of that but for secrets.
    `entries` has a digest of each setting that the entries of `data.path` have of their own.
    """

    settings: dict[str, Any]
    digests: dict[str, str] = field(default_factory=dict)
    environment: dict[str, list[str]] = field(default_factory=dict)
    salt: str = field(default_factory=lambda: secrets.token_hex(16))
    weight_files: dict[str, str] = field(default_factory=dict)
    entries: dict[str, str] = field(default_factory=dict)

    @classmethod
    def saved_in(cls, directory: RunDirectory) -> "Identity":
        """Format 1 has only `digests`, and its config."""
        facts = directory.facts
        settings = directory.relocated(facts["settings"]) if "settings" in facts else directory.saved_recipe()
        return cls(settings, **{each.name: facts[each.name] for each in fields(cls)[1:] if each.name in facts})

    def hash_of(self, key: str, value: Any) -> str:
        return _slow_hash(json.dumps(placeless(key, value), sort_keys=True, default=str), self.salt)


def identify_settings(config: Config, before: Identity) -> Identity:
    resolved = dict(leaves(saved_values(config, lambda _: False)))
    but_for_secrets = dict(leaves(saved_values(config, lambda reference: reference.is_secret)))
    keys = {key_of(place) for place in config.references} & resolved.keys()
    environment = {key: [before.hash_of(key, each[key]) for each in (resolved, but_for_secrets)] for key in keys}
    settings = json.loads(json.dumps(dict(leaves(saved_values(config))), default=str))
    return Identity(settings, {}, environment, before.salt, entries=entry_digests(config.data, before.salt))


def identify(plan: Plan, before: Identity) -> Identity:
    """Weights that are not downloaded yet have no digest."""
    own, config, training = identify_settings(plan.config, before), plan.config, plan.prompts.training
    assert training
    _weights_read.update(before.weight_files)
    models = {"model.path": plan.model} | ({"algorithm.teacher": plan.teacher} if plan.teacher else {})
    for key, model in models.items():
        files = [model.folder / name for name in weight_names(model.folder)]
        if all(map(Path.is_file, files)):
            own.weight_files.update(read := _read_weights(files))
            own.digests[f"{key} (weights)"] = joined_digest(read.values())
        own.digests[f"{key} (config and tokenizer)"] = _side_files_digest(model)
        if model.tower:
            own.digests[f"{key} (image processor)"] = joined_digest(
                map(file_digest, sorted(model.folder.glob(PROCESSOR_FILES)))
            )
    if plan.model.adapter and (start := plan.model.adapter.folder):
        own.digests["lora.path"] = weights_digest(start)
    own.digests["model.path (chat template)"] = joined_digest(
        [json.dumps(plan.tokenizer.chat_template, sort_keys=True)]
    )
    own.digests["data.path"] = training.order_digest
    for each in plan.prompts.evaluation:
        key, name = ("eval.path", each.name) if each.settings.path else ("eval.holdout", each.prompts.sample(0).source)
        own.digests[entry_title(key, name)] = each.prompts.digest
    arguments = map_files("run.plugin_args", own.settings["run.plugin_args"], _contents)
    for key, name in (plan.plugin_names | {"eval.function": config.eval.function}).items():
        own.digests.update(_plugin_digests(key, name, arguments) if name else {})
    if plan.agent:
        own.digests["agent.command"] = plan.agent.program.digest
    return own


def format_1_digests(plan: Plan, before: Identity) -> dict[str, str]:
    """What a run folder of format 1 would have for these inputs, if the environment had not changed."""
    assert plan.prompts.training
    arguments = copy.deepcopy(plan.config.run.plugin_args)
    for place in (place[2:] for place in plan.config.references if key_of(place) == "run.plugin_args" and place[2:]):
        with suppress(LookupError, TypeError):
            at(arguments, place[:-1])[place[-1]] = at(before.settings["run.plugin_args"], place)
    digests = {key: plugin_digest(key, name, arguments) for key, name in plan.plugin_names.items()}
    digests["data.path"] = plan.prompts.training.format_1_digest
    digests["model.path"] = hashlib.sha256((plan.model.folder / "config.json").read_bytes()).hexdigest()
    return digests | ({"agent.command": plan.agent.program.digest} if plan.agent else {})


def weights_digest(folder: Path) -> str:
    """Of an export. Its other files are the user's to edit."""
    with ThreadPoolExecutor(_READERS) as readers:
        return joined_digest(readers.map(file_digest, sorted(folder.glob("*.safetensors"))))


def _contents(file: str) -> str | None:
    return file_digest(Path(file)) if Path(file).is_file() else None


def _plugin_digests(key: str, name: str, arguments: Mapping[str, Any]) -> dict[str, str]:
    helpers = helper_files(module) if (module := plugin_module(key, name)) else {}
    own = {f"{key} (module {helper})": file_digest(file) for helper, file in helpers.items()}
    return {key: plugin_digest(key, name, arguments)} | own


def _side_files_digest(model: ModelSpec) -> str:
    """The template and the image processor have digests of their own."""
    patterns = (each for each in SIDE_FILES if "chat_template" not in each and each != PROCESSOR_FILES)
    return joined_digest(file_digest(path) for pattern in patterns for path in model.folder.glob(pattern))


def _read_weights(files: list[Path]) -> dict[str, str]:
    by_signature = {_signature(file): file for file in files}
    unread = {signature: file for signature, file in by_signature.items() if signature not in _weights_read}
    with ThreadPoolExecutor(_READERS) as readers:
        _weights_read.update(zip(unread, readers.map(file_digest, unread.values()), strict=True))
    return {signature: _weights_read[signature] for signature in by_signature}


def _signature(file: Path) -> str:
    """A write changes the ctime, which no program can set back."""
    status = file.stat()
    return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


@functools.cache
def _slow_hash(text: str, salt: str) -> str:
    """The text may be a password."""
    return hashlib.scrypt(text.encode(), salt=salt.encode(), n=2**14, r=8, p=1, dklen=16).hex()
