"""A plug-in that kills its own run's engine after the first step."""

import psutil

import miles


class Hooks(miles.RolloutHooks):
    def after_training(self, step, metrics):
        if step == 1:  # The server itself, which would take seconds to follow a killed scheduler.
            descendants = psutil.Process().children(recursive=True)
            next(each for each in descendants if each.name().startswith("sglang::sched")).parent().kill()
