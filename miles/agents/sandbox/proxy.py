"""Runs inside a sandbox that has no network, and gives it one port that leads to the gateway.

It listens on the sandbox's own loopback and hands the listening socket out to the runner. Then it becomes the command,
or with none, is a container's first process until its standard input closes. That also hands out the root folder,
through which the runner measures the container, and a socket on which the runner asks it to kill everything else.
The sandbox needs no Python of its own: this runs on the host's, so it imports only what loads in a millisecond.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import os
import select
import sys

SERVICE_SCORE = 999  # The oom_score_adj of an image's entry point. Its processes inherit it, even daemons.
SPARE_SERVICES = b"s"


def main(port: str, runner: str, *command: str) -> None:
    listener = _socket.socket()
    listener.bind(("127.0.0.1", int(port)))
    listener.listen(128)
    if not command:
        ours, theirs = _socket.socketpair()
        hand_over(runner, listener.detach(), os.open("/", os.O_PATH), theirs.detach())
        keep_container(ours)
        return
    hand_over(runner, listener.detach())
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores them, and the command would too.
        _signal.signal(number, _signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"{command[0]}: {error.strerror}")


def hand_over(runner: str, *descriptors: int) -> None:
    numbers = b"".join(descriptor.to_bytes(4, sys.byteorder) for descriptor in descriptors)
    handed = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, numbers)]
    _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM).sendmsg([b"."], handed, 0, runner)
    for descriptor in descriptors:
        os.close(descriptor)


def keep_container(runner: _socket.socket) -> None:
    """A container that is at its limits has no room for a new process to do the killing."""
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)  # Process 1 inherits every orphan.
    while 0 not in select.select([0, runner.fileno()], [], [])[0] and (order := runner.recv(1)):
        if order == SPARE_SERVICES:
            send(-1, _signal.SIGSTOP)  # So that none forks meanwhile.
            for name in os.listdir("/proc"):
                if name.isdigit() and name != "1" and not is_service(f"/proc/{name}"):
                    send(int(name), _signal.SIGKILL)
            send(-1, _signal.SIGCONT)
        else:
            send(-1, _signal.SIGKILL)
        runner.send(b".")


def is_service(process: str) -> bool:
    try:
        with open(f"{process}/oom_score_adj", "rb") as score:
            return int(score.read()) == SERVICE_SCORE
    except OSError:
        return False


def send(pid: int, number: int) -> None:
    try:  # noqa: SIM105
        os.kill(pid, number)
    except OSError:
        pass


if __name__ == "__main__":
    main(*sys.argv[1:])
