import asyncio

import pytest

from miles.cluster import connect
from miles.config.schema import ClusterConfig
from miles.errors import ConfigError


@pytest.mark.parametrize(("mode", "warns"), [(None, False), ("token", False), ("disabled", True)])
def test_only_a_cluster_without_authentication_gets_a_warning(monkeypatch, mode, warns):
    monkeypatch.setattr(connect.os, "environ", {"RAY_AUTH_MODE": mode} if mode else {})
    monkeypatch.setattr(connect.log, "warning", (warnings := []).append)
    with pytest.raises(ConfigError, match="host:port"):
        asyncio.run(connect.cluster_nodes(ClusterConfig(address="no port"), "cpu").__aenter__())
    assert bool(warnings) == warns
