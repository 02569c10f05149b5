"""The recipe that a command line stands for. A bridged run trains on exactly this."""

import math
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
from slime_bridge.flags.flag import Verdict
from slime_bridge.flags.parse import SECRET_IN_URL, Account
from slime_bridge.flags.table import AREAS, ASYNC_ROLLOUT, DEFAULT_ROLLOUT, FILTER, FLAGS
from slime_bridge.flags.upstream import all_flags

_ANY_STALENESS = 10**6
# miles knows this text: it checks no prompt against it, and keeps it out of exports.
_BARE_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
_PATIENT_S = 3600.0  # slime gives a reward no deadline, and a judge behind a queue may take minutes.
_NEEDS_EPISODES = [
    *("--custom-generate-function-path", "--custom-rm-path", "--rollout-max-context-len"),
    *("--rollout-stop", "--rollout-stop-token-ids", "--eval-reward-key", "--sglang-context-length"),
]


def make_recipe(account: Account, asynchronous: bool) -> dict[str, Any]:
    """Mistakes go into the account."""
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
    keys |= folder_keys(account) | _placement_keys(account) | _trainer_keys(account) | algorithm_keys(account)
    keys |= {"data.path": _source(account, "--prompt-data", account["--prompt-data"] or "")} | _tracking_keys(account)
    if not is_sft(account):
        keys |= (
            _pacing_keys(account, asynchronous) | _plugin_keys(account) | _reward_keys(account) | _eval_keys(account)
        )
    # slime reads no label unless it is told to.
    keys = {key: value for key, value in keys.items() if value is not None or key == "data.label_key"}
    keys["data.other_fields"] = False
    keys |= {"rollout.hooks": [f"{PLUGINS}:Hooks"], "run.plugin_args.slime": _plugin_args(account, keys)}
    recipe: dict[str, Any] = {}
    for key, value in sorted((keys | _own_keys(account)).items()):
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
        needed += [["--eval-prompt-data"]] if account["--eval-interval"] else []
    needed += [["--save"]] if account["--save-hf"] else []
    try:
        (account["--save-hf"] or "").format(rollout_id=0)
    except (LookupError, ValueError, AttributeError, TypeError):
        account.problems.append("--save-hf has braces that do not hold rollout_id. Write {rollout_id}.")
    for names in needed:
        if not any(name in account.given or any(name in each for each in account.problems) for name in names):
            account.problems.append(f"{' or '.join(names)} is needed. Add it.")


def _placement_keys(account: Account) -> dict[str, Any]:
    trainer, rollout = _trainer_devices(account), account["--rollout-num-gpus"]
    if is_sft(account):
        return {"placement.trainer_devices": trainer}
    mode = "split" if not account["--colocate"] else "overlap" if (rollout or 0) > trainer else "colocate"
    if mode == "overlap":
        account.judge("--colocate", Verdict.MAPPED, "`placement.mode=overlap`, because the engines have more devices")
    if mode == "colocate" and rollout not in (None, trainer):
        account.judge("--rollout-num-gpus", Verdict.HINT, f"with `--colocate` the engines take all {trainer} devices")
    rollout = trainer if mode == "colocate" else rollout
    return {"placement.mode": mode, "placement.trainer_devices": trainer, "placement.rollout_devices": rollout}


def _expert_parallel_size(account: Account) -> int:
    """miles splits each expert as it splits attention. With fewer groups of experts, a device holds as much."""
    names = ["--tensor-model-parallel-size", "--pipeline-model-parallel-size", "--expert-model-parallel-size"]
    tp, pp, ep = (account[name] for name in names)
    if account["--expert-tensor-parallel-size"] in (None, tp) or not (ep > 1 or account["--num-experts"]):
        account.judge("--expert-tensor-parallel-size", Verdict.NOT_NEEDED, "any experts are split as `trainer.tp` says")
    elif (fitting := math.gcd(ep, _trainer_devices(account) // (tp * pp))) != ep:
        account.judge(
            names[2], Verdict.HINT, f"`trainer.ep={fitting}`, because each expert is also split over {tp} devices"
        )
        return fitting
    return int(ep)


def _trainer_devices(account: Account) -> int:
    return int(account["--actor-num-nodes"] * account["--actor-num-gpus-per-node"])


def _trainer_keys(account: Account) -> dict[str, Any]:
    if not account["--use-dynamic-batch-size"]:
        account.judge("--max-tokens-per-gpu", Verdict.NOT_NEEDED, "there is no `--use-dynamic-batch-size`")
    tokens = account["--max-tokens-per-gpu"] if account["--use-dynamic-batch-size"] else None
    return {
        "model.dtype": "bfloat16" if account["--bf16"] else None,
        "trainer.max_tokens_per_microbatch": tokens and tokens * account["--context-parallel-size"],
        "trainer.ep": _expert_parallel_size(account),
        "trainer.recompute": bool(account["--recompute-granularity"]),
        "weights.bucket_mib": account["--update-weight-buffer-size"] / 2**20,
    }


def _pacing_keys(account: Account, asynchronous: bool) -> dict[str, Any]:
    size, bound = account["--rollout-batch-size"] or 0, account["--max-weight-staleness"]
    keys = {"rollout.max_new_tokens": account["--rollout-max-response-len"] or account["--rollout-max-context-len"]}
    if own_function(account, "--rollout-function-path"):
        for name in ("--over-sampling-batch-size", "--partial-rollout", "--dynamic-sampling-filter-path"):
            account.judge(name, Verdict.MAPPED, "on `args`, for the rollout function")
        if asynchronous:
            why = "`rollout.function`. It is called between updates, and not a round ahead as in train_async.py"
            account.judge("--rollout-function-path", Verdict.HINT, why)
        return keys | {"rollout.max_off_policy_steps": _ANY_STALENESS if bound is None else bound}
    if (spare := (account["--over-sampling-batch-size"] or size) - size) < 0:
        account.problems.append(f"--over-sampling-batch-size is below --rollout-batch-size {size}. Raise it.")
    is_fully_async = is_built_in(account["--rollout-function-path"], ASYNC_ROLLOUT)
    ahead = (asynchronous or is_fully_async) and bound != 0
    if account["--partial-rollout"] or is_fully_async:
        bound = _ANY_STALENESS if bound is None else bound
    elif not (ahead and bound):
        account.judge("--max-weight-staleness", Verdict.NOT_NEEDED, "no group is generated ahead")
        bound = int(ahead)
    return keys | {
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


def _reward_keys(account: Account) -> dict[str, Any]:
    kind, url = account["--rm-type"] or "", account["--rm-url"] or ""
    if SECRET_IN_URL.search(url):
        account.problems.append(
            "--rm-url holds a password or a key, which would be saved with the run. Use --custom-rm-path."
        )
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


def _eval_keys(account: Account) -> dict[str, Any]:
    words = account["--eval-prompt-data"] or []
    if not account["--eval-interval"]:
        return {}
    for name in ("input", "label"):
        if account[f"--eval-{name}-key"] != account[f"--{name}-key"]:
            account.judge(f"--eval-{name}-key", Verdict.UNSUPPORTED, f"every file is read by `--{name}-key`")
    words = ["aime", *words] if len(words) == 1 else words  # slime's name for a lone set.
    if len(words) % 2:
        account.problems.append("--eval-prompt-data takes pairs of a name and a path. Complete the last one.")
    sources = {
        name: _source(account, "--eval-prompt-data", path) for name, path in zip(words[::2], words[1::2], strict=False)
    }
    keys: dict[str, Any] = {
        "eval.path": {name: each if isinstance(each, str) else {"path": each} for name, each in sources.items()},
        "eval.function": own_function(account, "--eval-function-path") and f"{PLUGINS}:evaluate",
    }
    for name in ("temperature", "top-p", "top-k"):
        own = account[f"--eval-{name}"]
        keys[f"eval.{name.replace('-', '_')}"] = account[f"--rollout-{name}"] if own is None else own
    return keys


def _tracking_keys(account: Account) -> dict[str, Any]:
    if not account["--use-wandb"] or account["--wandb-mode"] == "disabled":
        return {}
    project = "/".join(filter(None, [account["--wandb-team"], account["--wandb-project"] or "uncategorized"]))
    return {"tracking.wandb_project": project, "tracking.wandb_offline": account["--wandb-mode"] == "offline"}


def _source(account: Account, name: str, text: str) -> Any:
    if "@[" not in text:
        return text
    if not (found := re.fullmatch(r"(.*)@\[ *(-?\d+)? *: *(-?\d+)? *\]", text)):
        account.problems.append(f"{name} {text}: write a slice of rows as path@[start:stop].")
        return text
    return {"path": found[1], "rows": [end and int(end) for end in found.groups()[1:]]}


def _plugin_args(account: Account, keys: dict[str, Any]) -> dict[str, Any]:
    """What plug-ins cannot read back from a key. So an override of that key reaches them too."""
    values = {}
    for name, flag in all_flags().items():
        is_set = name in account.given or (name in FLAGS and flag.key in keys)
        is_private = flag.secret or name in ("--set", "--wandb-host")
        if is_set and not is_private and (keys.get(flag.key or "") != account[name] or name == "--num-epoch"):
            values[flag.dest] = account[name]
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
