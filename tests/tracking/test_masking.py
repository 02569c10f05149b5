import json

import pytest

from miles.tracking.masking import read_masked


def test_secrets_in_free_form_settings_are_hidden_and_the_rest_is_kept(tmp_path):
    config = {
        "run": {"plugin_args": {"judge": {"api_key": "x1", "url": "http://a:x2@b/"}, "max_tokens": 5, "mode": "fast"}},
        "agent": {"env": ["PASSED", "A=x3"]},
        "slurm": {"setup": ["module load cuda", "export HF_TOKEN=x4"]},
        "reward": {"url": "http://b/score?key=x5"},
        "data": {"prompt_key": "question"},
    }
    (path := tmp_path / "config.yaml").write_text(json.dumps(config))
    shown = json.dumps(read_masked(path))
    assert not [secret for secret in ("x1", "x2", "x3", "x4", "x5") if secret in shown]
    assert all(kept in shown for kept in ("5", "fast", "PASSED", "A=", "module load cuda", "question"))


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("python /a/agent.py hunter2", "python /a/agent.py (hidden)"),
        ("agent -k hunter2 -phunter2 --pin=1234", "agent -k (hidden) (hidden) --pin=(hidden)"),
        ("sh -c 'A=hunter2 python agent.py'", "sh -c (hidden)"),
        ("agent --url https://host/hunter2/a.py", "agent --url (hidden)"),
        ("agent --key ${oc.env:KEY} ${oc.env:OTHER,hunter2}", "agent --key ${oc.env:KEY} (hidden)"),
        ("agent 'hunter2", "(hidden)"),
    ],
)
def test_an_agents_command_keeps_only_its_program_scripts_and_flags(tmp_path, command, shown):
    (path := tmp_path / "config.yaml").write_text(json.dumps({"agent": {"command": command}}))
    assert read_masked(path)["agent"]["command"] == shown


def test_a_key_is_known_by_its_look_under_any_name(tmp_path):
    arguments = {"judge": "4fJ9x2LmQ7vT1bNc8RzW", "model": "Qwen/Qwen3-30B-A3B-Instruct-2507"}
    (path := tmp_path / "config.yaml").write_text(json.dumps({"run": {"plugin_args": arguments}}))
    assert read_masked(path)["run"]["plugin_args"] == arguments | {"judge": "(hidden)"}


def test_a_key_in_a_sources_own_url_is_hidden(tmp_path):
    own = {"path": "a.jsonl", "reward": {"judge_url": "https://judge.example/v1?key=open-sesame", "rubric": "Kind?"}}
    (path := tmp_path / "config.yaml").write_text(json.dumps({"data": {"path": [own]}, "eval": {"path": {"a": own}}}))
    assert "open-sesame" not in (shown := str(read_masked(path))) and shown.count("Kind?") == 2
