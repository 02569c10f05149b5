"""Runs trainer ranks as forks of one clean process that has imported Megatron, so that no rank pays for imports."""

import faulthandler
import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
import warnings
from multiprocessing.connection import wait
from pathlib import Path

_DEADLINE_S = 240


class Ranks:
    """The test process cannot be the parent: a fork of a process that has used torch's threads hangs."""

    def __enter__(self):
        command = [sys.executable, "-m", __name__]
        root = Path(__file__).parents[2]
        self._parent = subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        return self

    def __exit__(self, *_):
        self._parent.communicate(timeout=_DEADLINE_S)

    def run(self, world_size, function, *args):
        """Each rank's result of `function(rank, world_size, store_file, *args)`, a function in tests/support."""
        pickle.dump((world_size, function, args), self._parent.stdin)
        self._parent.stdin.flush()
        failure, results = pickle.load(self._parent.stdout)
        if failure:
            raise AssertionError(failure)
        return [pickle.loads(result) for result in results]


def _rank_main(pipe, function, *args):
    faulthandler.enable()
    faulthandler.dump_traceback_later(_DEADLINE_S, exit=True)
    try:
        pipe.send((None, pickle.dumps(function(*args))))
    except BaseException:
        pipe.send((traceback.format_exc(), None))


def _run(world_size, function, args):
    context, processes, pending, results = multiprocessing.get_context("fork"), [], {}, [None] * world_size
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(world_size):
                reader, writer = context.Pipe(duplex=False)
                arguments = (writer, function, rank, world_size, Path(folder, "store"), *args)
                processes.append(context.Process(target=_rank_main, args=arguments))
                processes[-1].start()
                writer.close()
                pending[reader] = rank
            while pending:
                reader = wait(list(pending))[0]
                rank = pending.pop(reader)
                try:
                    failure, results[rank] = reader.recv()
                except EOFError:
                    failure = "It died or timed out: see the captured stderr."
                if failure:
                    return f"Rank {rank} failed.\n{failure}", None
            return None, results
        finally:
            for process in processes:
                process.kill()
                process.join()


def _serve():
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    from miles.devices import cpu_attention
    from miles.devices.runtime import open_device

    open_device("cpu")
    import miles.trainer.rank.state  # noqa: F401

    for size in 8, 16, 32:  # The tiny models' heads. Each rank would build these again.
        cpu_attention._forward.compiled(size=size)
        cpu_attention._backward.compiled(size=size)
    gc.freeze()
    while sys.stdin.buffer.peek(1):
        pickle.dump(_run(*pickle.load(sys.stdin.buffer)), replies)
        replies.flush()
    os._exit(0)  # Unloading these libraries is slow and noisy.


if __name__ == "__main__":
    _serve()
