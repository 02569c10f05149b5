"""The runner's side of a sandbox's proxy: what connects to it inside is passed on to the gateway."""

import asyncio
import contextlib
import functools
import os
import socket
import sys
import threading
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from miles.agents.sandbox.base import SandboxSpec

_PORT = 18471  # Below the ports that Linux hands out, and no common server's.
_INSIDE = "/.miles"
_MAX_CONNECTIONS = 64
URL = f"http://127.0.0.1:{_PORT}"


@functools.cache
def _host_python() -> tuple[list[tuple[str, str, bool]], list[str]]:
    """Mounts and a command that run this Python in any image, through this host's own loader and C library."""
    mapped = [Path(each.path) for each in psutil.Process().memory_maps()]
    loader = next(path for path in mapped if path.name.startswith("ld-linux"))
    libc = next(path for path in mapped if path.name.startswith("libc.so"))
    sources = {
        "loader": loader,
        "libc": libc.parent,
        "python/bin/python": Path(sys.executable).resolve(),
        f"python/{sys.platlibdir}": Path(sys.base_prefix, sys.platlibdir),
        "proxy.py": Path(__file__).with_name("proxy.py"),
    }
    libraries = f"{_INSIDE}/libc:{_INSIDE}/python/{sys.platlibdir}"
    python = [f"{_INSIDE}/loader", "--library-path", libraries, f"{_INSIDE}/python/bin/python", "-I", "-S"]
    return [(str(source), f"{_INSIDE}/{name}", False) for name, source in sources.items()], python


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="relay", daemon=True).start()
    return loop


class Relay:
    """The way from a sandbox that has no network to the gateway.

    Give the sandbox `mounts`, and put `command` before one command. `opened` is set once that has run.
    A container's first process also sends descriptors, which are then in `handed`, for the sandbox to close.
    """

    _starting = threading.Lock()

    def __init__(self, spec: SandboxSpec) -> None:
        with self._starting:
            (mounts, python), self._loop = _host_python(), _loop()
        self.mounts = [*mounts, (f"{spec.scratch}/relay", f"{_INSIDE}/relay", True)]
        self.command = [*python, f"{_INSIDE}/proxy.py", str(_PORT), f"{_INSIDE}/relay"]
        self.opened = threading.Event()
        self.handed: list[int] = []
        self._gateway = urlsplit(spec.gateway)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        folder = os.open(spec.scratch, os.O_PATH)
        try:
            self._socket.bind(f"/proc/self/fd/{folder}/relay")  # Its own name may be too long for a socket.
        finally:
            os.close(folder)
        os.chmod(f"{spec.scratch}/relay", 0o666)  # An image may have a user of its own. The folder is private.
        self._serving = asyncio.run_coroutine_threadsafe(self._serve(), self._loop)

    def close(self) -> None:
        self._serving.cancel()

    async def _serve(self) -> None:
        handed = asyncio.Event()
        with self._socket:
            self._loop.add_reader(self._socket, handed.set)
            try:
                await handed.wait()
            finally:
                self._loop.remove_reader(self._socket)
            descriptor, *self.handed = socket.recv_fds(self._socket, 1, 3, socket.MSG_CMSG_CLOEXEC)[1]
        for each in (descriptor, *self.handed):
            os.set_inheritable(each, False)
        room = asyncio.Semaphore(_MAX_CONNECTIONS)  # One agent must not use up the descriptors of all.
        with socket.socket(fileno=descriptor) as listener:
            listener.setblocking(False)
            self.opened.set()
            async with asyncio.TaskGroup() as connections:
                while await room.acquire():
                    inside, _ = await self._loop.sock_accept(listener)
                    connections.create_task(self._pass_on(inside)).add_done_callback(lambda _: room.release())

    async def _pass_on(self, inside: socket.socket) -> None:
        """When either side closes, so does the other: that is how the gateway learns of a disconnect."""
        with inside, socket.socket() as outside, contextlib.suppress(OSError):
            outside.setblocking(False)
            for each in (inside, outside):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.sock_connect(outside, (self._gateway.hostname, self._gateway.port))
            both = [asyncio.create_task(self._copy(*ends)) for ends in ((inside, outside), (outside, inside))]
            try:
                await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in both:
                    task.cancel()
                await asyncio.wait(both)

    async def _copy(self, source: socket.socket, target: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := await self._loop.sock_recv(source, 2**16):
                await self._loop.sock_sendall(target, data)
