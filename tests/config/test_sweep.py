import pytest

from miles.config.load import load_config
from miles.config.sweep import expand
from miles.errors import ConfigError, Problems


def values(overrides, section, name):
    problems = Problems()
    found = [getattr(getattr(load_config({}, own, problems), section), name) for own in expand(overrides).values()]
    problems.raise_any()
    return found


def test_a_sweep_is_every_combination_and_each_job_is_named_for_its_values():
    jobs = expand(["optim.lr=1e-6,3e-6", "run.steps=5", "run.seed=range(1,3)"])
    assert list(jobs) == [f"optim.lr-{lr}_run.seed-{seed}" for lr in ("1e-06", "3e-06") for seed in (1, 2)]
    assert jobs["optim.lr-3e-06_run.seed-1"] == ["optim.lr=3e-06", "run.steps=5", "run.seed=1"]
    assert expand(["run.steps=5"]) == {"job": ["run.steps=5"]}


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("optim.lr=1e-6, 3e-6", [1e-6, 3e-6]),
        ("optim.lr=choice(1e-6,3e-6)", [1e-6, 3e-6]),
        ("optim.betas=[0.9,0.99]", [[0.9, 0.99]]),
        ("optim.betas=[0.9,0.99],[0.8,0.9]", [[0.9, 0.99], [0.8, 0.9]]),
        ("algorithm.name=grpo,dapo", ["grpo", "dapo"]),
        ("data.prompt_key=007,frågor", ["007", "frågor"]),
        ("data.prompt_key='a,b'", ["a,b"]),
        ("data.prompt_key='a,b',c", ["a,b", "c"]),
        ("data.shuffle=true,false", [True, False]),
        ("checkpoint.every=null,5", [None, 5]),
        ("engine.args.chunked_prefill_size=512,1024", [{"chunked_prefill_size": size} for size in (512, 1024)]),
    ],
)
def test_values_reach_the_jobs_as_they_were_meant(override, expected):
    assert values([override], *override.partition("=")[0].split(".")[:2]) == expected


def test_a_folders_name_is_plain_short_and_its_own_whatever_the_values():
    jobs = expand([f"data.path=../a/x.jsonl,../b/x.jsonl,$x *,{'y' * 300}"])
    assert len(jobs) == 4 and all(name.replace(".", "").replace("-", "").isalnum() and len(name) < 60 for name in jobs)
    assert next(iter(expand(["data.path=../a/x.jsonl,z"]))) == next(iter(jobs))


def test_every_mistake_in_a_sweep_is_named():
    with pytest.raises(ConfigError) as raised:
        expand(
            ["optim.lr=1e-6,", "run.seed=1,1", "pool.devices=1,2", "reward.token=s3,cr3t", "optim.eps=interval(0,1)"]
        )
    causes = ["empty value", "twice", "pool.devices cannot differ", "reward.token cannot differ", "not a list"]
    assert all(cause in problem for cause, problem in zip(causes, raised.value.problems, strict=True))
    assert "cr3t" not in str(raised.value)
