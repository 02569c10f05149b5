import json
import logging
import sys
import tarfile
from pathlib import Path

import pytest
from hypothesis import settings

from miles.errors import ConfigError

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")
sys.modules.setdefault("fla", None)  # The gpu set has it, and transformers 5.19 would call its kernels on a CPU.


def pytest_collection_modifyitems(items):
    """A process holds one trainer at a time, and the shared one lasts to the end. So its tests go last."""
    items.sort(key=lambda item: "stack" in item.fixturenames)


@pytest.fixture(autouse=True)
def _no_secrets_of_other_tests(monkeypatch):
    monkeypatch.setattr("miles.secrecy._stand_ins", {})


@pytest.fixture
def miles_log(caplog, monkeypatch):
    """`caplog`, although a command in an earlier test has cut miles' logger off from it."""
    monkeypatch.setattr(logging.getLogger("miles"), "propagate", True)
    return caplog


@pytest.fixture
def project(tmp_path):
    """A user's folder, with a run of four steps in runs/first that the release with format 1 made under /project."""
    with tarfile.open(Path(__file__).with_name("fixtures") / "format_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "project"


@pytest.fixture(scope="session")
def task(tmp_path_factory):
    """Overrides for a tiny model and a task that it can learn."""
    from tests.support.tasks import learning_task

    return learning_task(tmp_path_factory.mktemp("task"))


@pytest.fixture(scope="session")
def _shared_stack(tmp_path_factory):
    from tests.support.stack import running_stack

    with running_stack(tmp_path_factory.mktemp("stack")) as stack:
        yield stack


@pytest.fixture
def stack(_shared_stack):
    """A real trainer and a real engine on one device, shared by all tests. Each test leaves them serving."""
    yield _shared_stack
    assert _shared_stack.job.workers.pool.router.failure is None


@pytest.fixture
def published_configs(monkeypatch, tmp_path_factory):
    """In place of the hub, it gives a published model's config.json and nothing else."""
    from benchmarks.shapes import CONFIGS

    def download(name, revision, patterns, quiet):
        if (config := CONFIGS.get(name.partition("/")[2])) is None or patterns != ["config.json"]:
            raise ConfigError(f"model.path={name} is not on the hub.")
        (folder := tmp_path_factory.mktemp("config") / "commit").mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    monkeypatch.setattr("miles.models.folder.download", download)
