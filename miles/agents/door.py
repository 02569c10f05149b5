"""Runs inside a sandbox that has no network, and gives it one port that leads to the gateway.

It listens on the sandbox's own loopback and hands the listening socket out to the runner. Then it becomes the command,
or with none, keeps a container alive until its standard input closes. The sandbox needs no Python of its own: this
runs on the host's, so it imports only what is built in or loads in a millisecond.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import os
import sys


def main(port: str, runner: str, *command: str) -> None:
    listener = _socket.socket()
    listener.bind(("127.0.0.1", int(port)))
    listener.listen(128)
    handed = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, listener.fileno().to_bytes(4, sys.byteorder))]
    _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM).sendmsg([b"."], handed, 0, runner)
    listener.close()
    if not command:
        _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)  # Process 1 inherits every orphan.
        os.read(0, 1)
        return
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores them, and the command would too.
        _signal.signal(number, _signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"{command[0]}: {error.strerror}")


if __name__ == "__main__":
    main(*sys.argv[1:])
