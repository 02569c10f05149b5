"""What a command in a sandbox prints, read without blocking."""

import contextlib
import os
import selectors
import subprocess
from typing import IO

KEPT_BYTES = 2**20


class Output(selectors.DefaultSelector):
    """The ends of a process's two streams. A `sink` gets the whole of the first."""

    def __init__(self, process: subprocess.Popen[bytes], sink: IO[bytes] | None = None) -> None:
        super().__init__()
        self.total, self._process, self._kept = 0, process, [bytearray(), bytearray()]
        self._sink = sink
        for stream, kept in zip((process.stdout, process.stderr), self._kept, strict=True):
            assert stream
            self.register(stream, selectors.EVENT_READ, kept)

    def read(self, seconds: float) -> bool:
        if not self.get_map():
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
            return False
        ready = self.select(seconds)
        for key, _ in ready:
            if data := os.read(key.fd, 2**16):
                self.total += len(data)
                if self._sink and key.fileobj is self._process.stdout:
                    self._sink.write(data)
                key.data.extend(data)
                del key.data[:-KEPT_BYTES]
            else:
                self.unregister(key.fileobj)
        return bool(ready)

    def texts(self) -> tuple[str, str]:
        return self._kept[0].decode(errors="replace"), self._kept[1].decode(errors="replace")
