"""A plug-in that kills its own run's engine after the first step."""

import psutil

import miles
from miles.engine.launch import SERVER


class Hooks(miles.RolloutHooks):
    def after_training(self, step, metrics):
        if step == 1:
            commands = {each: command_of(each) for each in psutil.Process().children(recursive=True)}
            ours = [each for each, command in commands.items() if command[1 : len(SERVER)] == SERVER[1:]]
            servers = [each for each in ours if each.parent() in ours]  # The others are their fork servers.
            assert servers, commands
            min(servers, key=psutil.Process.create_time).kill()


def command_of(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []
