"""Options of an agent program."""

from dataclasses import dataclass

from miles.config.option import option


@dataclass(frozen=True)
class AgentConfig:
    """The agent program and its sandbox."""

    command: str | None = option(
        None, "An agent program, such as `python my_agent.py`. It reads the prompt, calls the policy and prints."
    )
    harness: str | None = option(None, "A preset for a known agent program.", choices=["claude-code", "codex"])
    sandbox: str = option("bubblewrap", "`bubblewrap`, `docker`, `podman`, `none`, or a plug-in.", may_change=True)
    image: str | None = option(None, "The container image to run in.")
    image_key: str | None = option(None, "A field that holds each row's image.")
    mounts: list[str] = option([], "What else the agent sees, each as `PATH[:TARGET][:rw]`.", may_change=True)
    env: list[str] = option([], "Its variables: `NAME` passes yours on, `NAME=value` sets one.", may_change=True)
    network: bool = option(False, "Let it reach more than the gateway.", may_change=True)
    max_concurrent: int = option(32, "Attempts at once on each node.", at_least=1, may_change=True)
    max_turns: int | None = option(None, "Calls to the model in one attempt. By default, no limit.", at_least=1)
    timeout_s: float = option(
        1800.0, "Seconds that the agent may run, not counting while all engines sleep.", above=0, may_change=True
    )
    sandbox_timeout_s: float = option(
        600.0, "Seconds to make a sandbox, with its image, or to remove it.", above=0, may_change=True
    )
    max_memory_gib: float = option(
        8.0, "Memory of one attempt. A task that declares more gets that.", above=0, may_change=True
    )
    max_processes: int = option(4096, "Processes and threads of one attempt.", at_least=1, may_change=True)
    max_disk_gib: float = option(
        16.0, "Files that one attempt writes. A task that declares more gets that.", above=0, may_change=True
    )
    max_traces_gib: float = option(10.0, "The run's traces. Beyond it, the oldest go.", above=0, may_change=True)
    retries: int = option(1, "New attempts after a failure that is not the agent's.", at_least=0, may_change=True)

    @property
    def is_set(self) -> bool:
        return bool(self.command or self.harness)
