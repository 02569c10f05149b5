"""The recipe that a command line stands for. A bridged run trains on exactly this."""

import os
import re
from importlib.machinery import PathFinder
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from slime_bridge.dialect.rewards import type_problem
from slime_bridge.flags.algorithm import PLUGINS, algorithm_keys, idle_flags, is_built_in, is_sft
from slime_bridge.flags.checkpoints import folder_keys
from slime_bridge.flags.data import data_keys
from slime_bridge.flags.evaluation import evaluation_keys, read_sets
from slime_bridge.flags.flag import Verdict
from slime_bridge.flags.layout import layout_keys
from slime_bridge.flags.models import is_only_distilled, lora_keys, teacher_keys
from slime_bridge.flags.parse import SECRET_IN_URL, Account
from slime_bridge.flags.table import AREAS, ASYNC_ROLLOUT, DEFAULT_ROLLOUT, FILTER, FLAGS
from slime_bridge.flags.upstream import all_flags
from slime_bridge.flags.weights import starting_model
from slime_bridge.shape import check_model

_ANY_STALENESS = 10**6
# miles knows this text: it checks no prompt against it, and keeps it out of exports.
_BARE_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
_PATIENT_S = 3600.0  # slime gives a reward no deadline, and a judge behind a queue may take minutes.
_READ_ONLY_IF_NAMED = ("data.label_key", "data.image_key")  # By slime. miles has defaults for them.
_NEEDS_EPISODES = [
    *("--custom-generate-function-path", "--custom-rm-path"),
    *("--rollout-stop", "--rollout-stop-token-ids", "--eval-reward-key", "--sglang-context-length"),
]


def make_recipe(account: Account, asynchronous: bool, at_launch: bool = False) -> dict[str, Any]:
    """Mistakes go into the account. Only a launch asks the hub for the model's config."""
    own = _own_keys(account)
    model = own.get("model.path") or starting_model(account)
    if model:
        check_model(account, str(model), own.get("model.revision"), at_launch)
    teacher = teacher_keys(account, is_named="algorithm.teacher" in own)
    idle = idle_flags(account)
    for name, why in idle.items():
        if account.is_mapped(name):
            account.judge(name, Verdict.NOT_NEEDED, why)
    _require(account)
    keys = {
        flag.key: account[flag.name]
        for flag in all_flags().values()
        if flag.key and flag.name not in idle and (flag.name in FLAGS or flag.name in account.given)
    }
    keys |= {"model.path": model} | folder_keys(account, model) | layout_keys(account, is_sft(account))
    keys |= algorithm_keys(account) | teacher | lora_keys(account) | data_keys(account) | _tracking_keys(account)
    sets = [] if is_sft(account) else read_sets(account)
    if not is_sft(account):
        keys |= _pacing_keys(account, asynchronous) | _plugin_keys(account) | _reward_keys(account, sets)
        keys |= evaluation_keys(account, sets)
        keys["eval.function"] = (
            f"{PLUGINS}:evaluate" if sets and own_function(account, "--eval-function-path") else None
        )
    keys = {key: value for key, value in keys.items() if value is not None or key in _READ_ONLY_IF_NAMED}
    keys["data.other_fields"] = False
    keys |= {"rollout.hooks": [f"{PLUGINS}:Hooks"], "run.plugin_args.slime": _plugin_args(account, keys, sets)}
    recipe: dict[str, Any] = {}
    for key, value in sorted((keys | own).items()):
        *sections, name = key.split(".")
        section = recipe
        for part in sections:
            section[part] = section[part] if isinstance(section.get(part), dict) else {}
            section = section[part]
        section[name] = _literal(value)
    return recipe


def own_function(account: Account, name: str) -> str | None:
    """The user's rollout or evaluation function."""
    path = account[name] or account["--rollout-function-path"]
    return None if is_built_in(path, DEFAULT_ROLLOUT) or is_built_in(path, ASYNC_ROLLOUT) else path


def _require(account: Account) -> None:
    needed = [["--hf-checkpoint"], ["--prompt-data"], ["--rollout-batch-size"], ["--num-rollout", "--num-epoch"]]
    if not is_sft(account):
        needed += [["--rollout-max-response-len", "--rollout-max-context-len"], ["--rollout-num-gpus", "--colocate"]]
        needed += [["--eval-prompt-data", "--eval-config"]] if account["--eval-interval"] else []
    needed += [["--save"]] if account["--save-hf"] else []
    try:
        (account["--save-hf"] or "").format(rollout_id=0)
    except (LookupError, ValueError, AttributeError, TypeError):
        account.problems.append("--save-hf has braces that do not hold rollout_id. Write {rollout_id}.")
    for names in needed:
        if not any(name in account.given or any(name in each for each in account.problems) for name in names):
            account.problems.append(f"{' or '.join(names)} is needed. Add it.")


def _pacing_keys(account: Account, asynchronous: bool) -> dict[str, Any]:
    size, bound = account["--rollout-batch-size"] or 0, account["--max-weight-staleness"]
    if own_function(account, "--rollout-function-path"):
        for name in ("--over-sampling-batch-size", "--partial-rollout", "--dynamic-sampling-filter-path"):
            account.judge(name, Verdict.MAPPED, "on `args`, for the rollout function")
        if asynchronous:
            why = "`rollout.function`. It is called between updates, and not a round ahead as in train_async.py"
            account.differ("--rollout-function-path", why)
        return {"rollout.max_off_policy_steps": _ANY_STALENESS if bound is None else bound}
    if (spare := (account["--over-sampling-batch-size"] or size) - size) < 0:
        account.problems.append(f"--over-sampling-batch-size is below --rollout-batch-size {size}. Raise it.")
    is_fully_async = is_built_in(account["--rollout-function-path"], ASYNC_ROLLOUT)
    ahead = (asynchronous or is_fully_async) and bound != 0
    if account["--partial-rollout"] or is_fully_async:
        bound = _ANY_STALENESS if bound is None else bound
    elif not (ahead and bound):
        account.judge("--max-weight-staleness", Verdict.NOT_NEEDED, "no group is generated ahead")
        bound = int(ahead)
    return {
        "rollout.mode": "async" if ahead else "sync",
        "rollout.target_lag": 1 if ahead else None,
        "rollout.max_off_policy_steps": bound,
        "rollout.over_sampling": spare,
    }


def _plugin_keys(account: Account) -> dict[str, Any]:
    function, keep = own_function(account, "--rollout-function-path"), account["--dynamic-sampling-filter-path"]
    causes = [name for name in _NEEDS_EPISODES if account[name]]
    if account["--use-rollout-routing-replay"]:  # A custom reward can do without, unless it calls `/generate`.
        causes = [name for name in causes if name != "--custom-rm-path"]
    if cause := ("--rollout-function-path" if function else next(iter(causes), None)):
        why = f"`{cause}` generates through `/generate`, which does not report the experts"
        account.judge("--use-rollout-routing-replay", Verdict.UNSUPPORTED, why)
    else:
        account.judge("--rollout-skip-special-tokens", Verdict.NOT_NEEDED, "the reward gets no special tokens anyway")
    if is_built_in(account["--rollout-function-path"], ASYNC_ROLLOUT):
        account.judge(
            "--rollout-function-path", Verdict.MAPPED, "`rollout.mode=async`, in which slow groups join later rounds"
        )
    elif not function:
        account.judge("--rollout-function-path", Verdict.NOT_NEEDED, "it is the default")
    keys: dict[str, Any] = {
        "rollout.generate": causes and f"{PLUGINS}:generate",
        "rollout.function": function and f"{PLUGINS}:rollout",
    }
    if keep and not function:
        keys["rollout.filter"] = "varied_rewards" if is_built_in(keep, FILTER) else f"{PLUGINS}:keep"
    if (function or account["--custom-generate-function-path"]) and not account["--apply-chat-template"]:
        # The plug-in renders the prompts, and they may be messages, which miles takes only with a template.
        keys |= {"data.apply_chat_template": True, "data.chat_template_args": {"chat_template": _BARE_TEMPLATE}}
    return {key: name for key, name in keys.items() if name}


def _reward_keys(account: Account, sets: list[dict[str, Any]]) -> dict[str, Any]:
    kind, url = account["--rm-type"] or "", account["--rm-url"] or ""
    if SECRET_IN_URL.search(url):
        account.problems.append(
            "--rm-url holds a password or a key, which would be saved with the run. Use --custom-rm-path."
        )
    if is_only_distilled(account) and not kind:
        if sets:
            account.problems.append("--eval-interval needs a reward, and the teacher gives none. Add --rm-type.")
        return {}
    if account["--custom-rm-path"]:
        account.judge("--rm-type", Verdict.MAPPED, "on `args`, for the custom reward")
    elif kind and (problem := type_problem(kind, url, account["--reward-key"])):
        account.problems.append(problem)
    elif not url:
        account.judge("--group-rm", Verdict.NOT_NEEDED, "built-in rewards score each sample alone")
        # Not async, so it runs in the grading processes. Only slime's own Sample holds all of a dict.
        # A plug-in that generates may also give a sample a `custom_rm_path`.
        generates = account["--custom-generate-function-path"] or own_function(account, "--rollout-function-path")
        if not generates and not (account["--reward-key"] and _has_readers_of_rewards(account)):
            return {"reward.function": f"{PLUGINS}:built_in_reward"}
    key, name = ("reward.group_function", "group_reward") if account["--group-rm"] else ("reward.function", "reward")
    return {key: f"{PLUGINS}:{name}", "reward.timeout_s": _PATIENT_S}


def _has_readers_of_rewards(account: Account) -> bool:
    keep = account["--dynamic-sampling-filter-path"]
    others = account["--custom-reward-post-process-path"] or account["--eval-reward-key"]
    return bool(others or (keep and not is_built_in(keep, FILTER)))


def _tracking_keys(account: Account) -> dict[str, Any]:
    if not account["--use-wandb"] or account["--wandb-mode"] == "disabled":
        return {}
    project = "/".join(filter(None, [account["--wandb-team"], account["--wandb-project"] or "uncategorized"]))
    return {"tracking.wandb_project": project, "tracking.wandb_offline": account["--wandb-mode"] == "offline"}


def _plugin_args(account: Account, keys: dict[str, Any], sets: list[dict[str, Any]]) -> dict[str, Any]:
    """What plug-ins cannot read back from a key. So an override of that key reaches them too."""
    values = {}
    for name, flag in all_flags().items():
        is_set = name in account.given or (name in FLAGS and flag.key in keys)
        is_private = flag.secret or name in ("--set", "--explain", "--wandb-host")
        if is_set and not is_private and (keys.get(flag.key or "") != account[name] or name == "--num-epoch"):
            values[flag.dest] = account[name]
    if sets and account["--eval-config"]:
        values["eval_datasets"] = sets
    if folders := _plugin_folders(account):
        values["python_path"] = folders
    if account.is_mapped("--custom-config-path"):  # Not its contents, which may hold a tool's key.
        values["custom_config_path"] = os.path.abspath(os.path.expanduser(account["--custom-config-path"]))
    return values


def _plugin_folders(account: Account) -> list[str]:
    """Where the plug-ins are found now, so that the recipe runs without the script's PYTHONPATH."""
    paths = [account[flag.name] for flag in AREAS["Plug-ins"] if flag.name != "--custom-config-path"]
    packages = {path.partition(".")[0] for path in paths if path} - {"slime", "miles", ""}
    folders = dict.fromkeys(map(os.path.abspath, ["", *os.environ.get("PYTHONPATH", "").split(os.pathsep)]))
    return [folder for folder in folders if any(PathFinder.find_spec(name, [folder]) for name in packages)]


def _own_keys(account: Account) -> dict[str, Any]:
    keys = {}
    for word in account["--set"] or []:
        key, equals, text = word.partition("=")
        try:
            if not equals:
                raise ValueError(word)
            values: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
            keys[key] = values["value"]
        except (ValueError, YAMLError, OmegaConfBaseException):
            account.problems.append(f"--set {key} cannot be read. Write KEY=VALUE, as in --set run.device=cpu.")
    return keys


def _literal(value: Any) -> Any:
    """A recipe would read `${...}` in a user's text as an interpolation."""
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", lambda found: found[1] * 2 + "\\${", value)
    if isinstance(value, dict):
        return {name: _literal(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_literal, value))
    return value if value is None or isinstance(value, int | float) else str(value)
