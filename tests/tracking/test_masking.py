import json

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
