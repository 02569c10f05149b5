"""A plug-in that kills its own run's engines after the first step."""

import psutil

import miles


class Hooks(miles.RolloutHooks):
    def after_training(self, step, metrics):
        for process in psutil.Process().children(recursive=True) if step == 1 else ():
            if process.name().startswith("sglang::sched"):
                process.kill()
