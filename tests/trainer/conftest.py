import pytest
import torch

from tests.support.models import write_model
from tests.support.ranks import Ranks


@pytest.fixture(scope="session")
def ranks():
    with Ranks() as ranks:
        yield ranks


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Tiny models gain nothing from threads, which spin while they wait for a busy core."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny") / "model")
