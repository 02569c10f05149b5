"""The worker that owns one node's part of an SGLang server."""

import contextlib
import os
import socket
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from miles.cluster.fork_server import ForkServer
from miles.cluster.guard import Guarded, outlasting_signals
from miles.devices.host import allocator_environment, resident_bytes, socket_environment
from miles.engine.folder import link_model
from miles.engine.launch import QUICK_EXIT, SERVER, EngineSpec, as_flags, server_environment, server_options
from miles.engine.server import KEY_VARIABLES
from miles.secrecy import masked


@dataclass(frozen=True)
class Keys:
    """A server's two API keys: for generation, and for its control routes."""

    inference: str = field(repr=False)
    admin: str = field(repr=False)


class EngineWorker:
    """The worker that starts, watches and stops one node's part of an SGLang server."""

    def __init__(self, spec: EngineSpec, keys: Keys, host: str, log: Path, env: Mapping[str, str]) -> None:
        self._spec, self._keys, self._host, self._log, self._env = spec, keys, host, log, env
        self._server: ForkServer | None = None
        self._reserved: list[socket.socket] = []

    def reserve_port(self) -> int:
        """A port that stays ours while the server loads: bound, so nobody else is given it, but not listening."""
        holder = socket.socket()
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((self._host, 0))
        self._reserved.append(holder)
        return int(holder.getsockname()[1])

    def launch(self, nodes: int, node_rank: int, first_node: str | None) -> str:
        """Starts the server and returns its URL at once. `first_node` is where the parts of a wide engine meet."""
        scratch, port = Path(tempfile.mkdtemp(prefix="engine-")), self.reserve_port()
        folder = link_model(
            self._spec.model, self._spec.dtype, scratch / "model", with_weights=self._spec.reads_weights
        )
        options = server_options(self._spec, folder) | {"host": self._host, "port": port}
        env = {
            **QUICK_EXIT,
            **os.environ,
            **socket_environment(self._host),
            **self._env,
            **server_environment(self._spec),
        }
        env |= allocator_environment(env)
        env |= dict(zip(KEY_VARIABLES.values(), (self._keys.inference, self._keys.admin), strict=True))
        env["SGLANG_HOST_IP"] = self._host  # Otherwise it looks for a route to a public address.
        if nodes > 1:
            options |= {"nnodes": nodes, "node_rank": node_rank, "dist_init_addr": first_node}
        else:  # torch's TCP store would listen on every interface.
            env["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{scratch}/store"
        with outlasting_signals():
            self._server = ForkServer([*SERVER, *as_flags(options)], scratch, env)
        self._copier = threading.Thread(target=self._copy_log, args=[self._server.guarded], daemon=True)
        self._copier.start()
        return f"http://{self._host}:{port}"

    def end_server(self, timeout_s: float) -> bool:
        """True if its processes are gone in time, and `restart_server` can follow."""
        return self._server is not None and self._server.end_run(timeout_s)

    def restart_server(self) -> None:
        """With the same options, port and keys. It returns at once."""
        assert self._server
        self._server.start_run()

    def is_running(self) -> bool:
        return self._server is not None and self._server.is_running()

    def resident_bytes(self) -> int:
        assert self._server
        return resident_bytes(self._spec.device, self._server.guarded.pids(), self._env.get("CUDA_VISIBLE_DEVICES"))

    def close(self) -> None:
        if self._server:
            self._server.stop()
            self._copier.join(5)
        for holder in self._reserved:
            holder.close()

    def _copy_log(self, server: Guarded) -> None:
        """SGLang prints its arguments, keys included."""
        assert server.process.stdout
        with server.process.stdout as output, self._log.open("ab", buffering=0) as log:
            for line in output:
                for key in (self._keys.inference, self._keys.admin):
                    line = line.replace(key.encode(), b"<key>")
                with contextlib.suppress(OSError):  # On a full disk, the server must not block on its output.
                    log.write(os.fsencode(masked(os.fsdecode(line))))
