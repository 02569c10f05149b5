"""Runs one episode of a verifiers 0.4 environment as an agent program, and prints its reward. See docs/verifiers.md.

It runs in verifiers' own virtual environment.
"""

# ruff: noqa: E402
import argparse
import asyncio
import itertools
import json
import os
import sys
import tomllib
import urllib.request
from pathlib import Path

# The server of each client that names none, such as a judge that a task makes. Importing verifiers reads it.
NO_SERVER = os.environ["PRIME_INFERENCE_URL"] = "no-default-server:"
# Every call to the gateway is trained, so no other client may find it in the usual variables.
GATEWAY, KEY_VARIABLE = os.environ.pop("OPENAI_BASE_URL", ""), "POLICY_API_KEY"
os.environ[KEY_VARIABLE] = os.environ.pop("OPENAI_API_KEY", "")
for variable in ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"):
    os.environ.pop(variable, None)

import verifiers.v1 as vf
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import DEFAULT_PRIME_INFERENCE_URL
from verifiers.v1.runtimes.subprocess import SubprocessRuntime

LOCAL_RUNTIMES = ("subprocess", "docker", "podman", "apptainer")


async def prepare_script(runtime, script, env=None, *, activate=True):
    """verifiers 0.4.0 downloads uv and a harness's packages. Those of the `null` harness are installed here already."""
    path = runtime.workdir / f"script-{abs(hash(script))}.py"
    path.write_bytes(script.encode() if isinstance(script, str) else script)
    return [sys.executable, str(path)]


SubprocessRuntime.prepare_uv_script = prepare_script


def load(file):
    """The environment, and the name of the role that the policy plays."""
    given = tomllib.loads(file.read_text("utf-8-sig")).get("env") or sys.exit(f"{file} has no [env] block. Add one.")
    kind = vf.env_config_type(given.get("taskset", {}).get("id", ""), given.get("id", ""))
    for name, field in kind.model_fields.items():
        if isinstance(field.default, vf.AgentConfig) and isinstance(field.default.runtime, vf.PrimeConfig):
            given.setdefault(name, {}).setdefault("runtime", {"type": "subprocess"})
    config = vf.resolve_env_config(given)
    roles = agent_config_fields(config)
    policies = [name for name, role in roles.items() if role.client is None]
    if problems := [*cloud_problems(config.model_dump(), "env"), *role_problems(config, roles, policies)]:
        sys.exit("\n".join(f"{file}: {problem}" for problem in problems))
    return vf.load_environment(config), policies[0]


def cloud_problems(value, key):
    if isinstance(value, dict):
        if value.get("base_url") in (NO_SERVER, DEFAULT_PRIME_INFERENCE_URL):
            yield f"{key} would call verifiers' default service. Give it your own base_url and api_key_var."
        if key.endswith(".runtime") and value.get("type") not in LOCAL_RUNTIMES:
            yield f"{key} is a hosted sandbox. Set its type to one of: {', '.join(LOCAL_RUNTIMES)}."
        for name, inner in value.items():
            yield from cloud_problems(inner, f"{key}.{name}")
    elif isinstance(value, list):
        yield from cloud_problems(dict(enumerate(value)), key)


def role_problems(config, roles, policies):
    if len(policies) != 1:
        found = ", ".join(policies) or "none"
        yield f"each role without a client is trained, and there must be one ({found}). Give the others a client."
    for name, harness in config.agent_harnesses().items():
        if vf.load_harness(harness).EXECUTES_CODE and roles[name].runtime.type == "subprocess":
            yield (
                f"the {harness.id} harness would run the model's commands beside the scorer, where they can forge a "
                f'reward. Set env.{name}.harness.id = "null", or give the role a container as its runtime.'
            )
        if name in policies and roles[name].retries != vf.RetryConfig():
            yield f"env.{name}.retries would have the abandoned turns trained too. Remove it."


def own_task(env):
    headers = {"Authorization": f"Bearer {os.environ[KEY_VARIABLE]}"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(os.environ["MILES_METADATA_URL"], headers=headers)) as response:
        row = json.load(response)
    task = next(itertools.islice(env.taskset, row["task"], None), None) if "task" in row else None
    if task is None or task.key != row.get("task_key"):
        sys.exit("This row is not one of the taskset's tasks. Write data.path again, with --list.")
    return task


async def play(env, task, policy):
    client = vf.EvalClientConfig(base_url=GATEWAY, api_key_var=KEY_VARIABLE)
    async with env.serving():
        episode = await env.run_episode(task, vf.ModelContext("policy", client, vf.Sampling()))
    if not episode.ok:  # It raises nothing, and its reward is 0.
        errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
        sys.exit("\n".join(["The episode failed.", *(error.traceback or error.message for error in errors)]))
    traces = episode.by_agent.get(policy, [])
    if len(traces) != 1:
        sys.exit(f"The policy ran {len(traces)} times in the episode, and an attempt has one reward.")
    [trace] = traces
    has_stalled = trace.is_timeout and trace.stop_condition != "agent_timeout"  # verifiers calls that no failure.
    if has_stalled or not trace.rewards or None in trace.rewards.values():
        sys.exit(f"The episode was not scored in full. It stopped with {trace.stop_condition}.")
    parts = {name: value for name, value in trace.metrics.items() if value is not None}
    parts |= {name: reward.score for name, reward in trace.rewards.items()}
    return parts | {"truncated": float(trace.is_truncated), "reward": trace.reward}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a TOML file with verifiers' [env] block")
    parser.add_argument("modules", type=Path, nargs="*", help="the files of a taskset that is not installed")
    parser.add_argument("--list", type=int, metavar="N", help="print the first N tasks, as rows for data.path")
    arguments = parser.parse_args()
    sys.path += [str(module.absolute().parent) for module in arguments.modules]
    # Whatever else is printed, by the environment or its children, goes to stderr. It may be the model's text.
    with open(os.dup(1), "w") as output:
        os.dup2(2, 1)
        env, policy = load(arguments.config)
        if arguments.list is None:
            print(json.dumps(asyncio.run(play(env, own_task(env), policy))), file=output)
        for number, task in enumerate(itertools.islice(env.taskset, arguments.list or 0)):
            prompt = task.data.prompt_text or task.data.name or f"Task {number}"
            print(json.dumps({"prompt": prompt, "task": number, "task_key": task.key}), file=output)


if __name__ == "__main__":
    main()
