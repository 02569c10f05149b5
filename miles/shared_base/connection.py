"""The connection between a sweep and one of its jobs: pickles over a socket pair, which no other process can reach."""

import asyncio
import contextlib
import pickle
import socket
from collections.abc import AsyncIterator
from typing import Any

_LENGTH_BYTES = 8

Message = tuple[Any, ...]


class Connection:
    """One end. What is sent in one turn of the event loop arrives in one, so a step's requests stay a batch.

    Sending never waits, so that a job whose loop is blocked holds up nobody.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._unsent: list[Message] = []

    @classmethod
    async def open(cls, own: socket.socket) -> "Connection":
        return cls(*await asyncio.open_connection(sock=own))

    def send(self, *message: Any) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self.flush)
        self._unsent.append(message)

    async def messages(self) -> AsyncIterator[Message]:
        """Until either end closes."""
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
                for message in pickle.loads(await self._reader.readexactly(length)):
                    yield message

    def close(self) -> None:
        self._writer.transport.abort()

    def flush(self) -> None:
        messages, self._unsent = self._unsent, []
        try:
            data = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
        except Exception:
            self.close()  # Or both ends would wait for ever.
            raise
        if messages and not self._writer.is_closing():
            self._writer.writelines([len(data).to_bytes(_LENGTH_BYTES), data])
