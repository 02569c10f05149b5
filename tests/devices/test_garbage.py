import subprocess
import sys

CONNECTIONS = """
import asyncio, gc, socket
from miles.devices.host import collect_garbage_rarely

async def connect():
    for _ in range(3000):
        ours, theirs = socket.socketpair()
        with theirs:
            _, writer = await asyncio.open_connection(sock=ours)
            writer.close()
            await writer.wait_closed()

collect_garbage_rarely()
asyncio.run(connect())
print(sum(isinstance(each, asyncio.Transport) for each in gc.get_objects()))
"""


def test_closed_connections_do_not_pile_up():
    """asyncio leaves each in a cycle, and every request to an engine has its own."""
    assert int(subprocess.check_output([sys.executable, "-c", CONNECTIONS])) < 500
