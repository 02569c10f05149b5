"""A sandbox that notes what is done to it, and fails or waits where files beside the notes tell it to."""

import os
import time
from pathlib import Path

from miles.agents.sandbox.local import Bubblewrap


class Noted(Bubblewrap):
    is_halted = False

    def create(self):
        self._phase("create")
        return super().create()

    def halt(self):
        self.is_halted = True
        super().halt()

    def remove(self):
        super().remove()
        self._phase("remove")

    def _phase(self, name):
        folder = Path(os.environ["SANDBOX_NOTES"])
        with (folder / name).open("a") as notes:
            notes.write(f"{self.spec.name}\n")
        while (folder / f"hold-{name}").exists() and not (self.is_halted and name == "create"):
            time.sleep(0.01)
        if (once := folder / f"fail-{name}-once").exists():
            once.unlink()
            raise OSError("the daemon is away")
        if (always := folder / f"fail-{name}").exists():
            raise OSError(always.read_text())
