"""Plug-ins and a grader that fail when they are told to, for tests and for benchmarks/chaos.py.

A fault is a file in the folder that FAULTS names. It holds the first step at which it strikes, and strikes once.
"""

import asyncio
import contextlib
import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import miles

_step = 0


def strikes(name, step=None):
    with contextlib.suppress(FileNotFoundError, KeyError):
        file = Path(os.environ["FAULTS"], name)
        if int(file.read_text() or 0) <= (_step if step is None else step):
            file.unlink()
            return True
    return False


def raise_if(name, step=None, kind=RuntimeError):
    if strikes(name, step):
        raise kind(f"The fault {name} struck with {miles.run_config()['run']['plugin_args']}.")


class Hooks(miles.RolloutHooks):
    def begin_progress_batch(self, target_weight_version, step_target_groups, initial_completed):
        global _step
        _step = target_weight_version + 1

    def before_training(self, step, groups):
        raise_if("before_training")
        if strikes("exit"):
            sys.exit(1)

    def after_training(self, step, metrics):
        raise_if("after_training")

    def extra_metrics(self, step, metrics):
        raise_if("extra_metrics", step)
        return {}


async def episode(sample, context):
    await context.generate(sample)
    if not context.evaluation:
        raise_if("episode", kind=ConnectionError)
        await asyncio.sleep(3600 * strikes("deadline"))
    return sample


def keep(group):
    raise_if("filter")
    return True


async def best_at_step_3(context, name, version, groups):
    raise_if("evaluation", version, asyncio.CancelledError)
    for sample in (sample for group in groups for sample in group.samples):
        await context.generate(sample)
        sample.reward = float(version == 3)
    return groups


class Grader(ThreadingHTTPServer):
    """A `remote` reward that answers 503 while `is_down()`. Use it in a `with`."""

    request_queue_size = 512

    def __init__(self, is_down):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                response = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["response"]
                status, score = 503 if is_down() else 200, sum(map(ord, response)) % 7 / 7
                with contextlib.suppress(ConnectionError):
                    self.send_response(status)
                    self.end_headers()
                    self.wfile.write((str(score) if status == 200 else f"Nothing at {self.path}").encode())

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_):
        """A driver that is killed leaves half a request."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
