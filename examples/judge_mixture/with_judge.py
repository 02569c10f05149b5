"""Serves a model as the judge on this machine's CPU, for as long as a command runs.

    python with_judge.py MODEL COMMAND...

The server is SGLang, on loopback. The command finds it in JUDGE_URL, and its key in JUDGE_KEY.
This borrows miles' private launcher, because SGLang alone does not run on every CPU. On a GPU, start SGLang yourself.
"""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from miles.engine.launch import EngineSpec
from miles.engine.worker import EngineWorker, Keys
from miles.errors import MilesError
from miles.models import fetch_model, read_model_spec

START_S = 600


@contextmanager
def serving(name):
    """Yields the variables that lead to the server."""
    model = read_model_spec(fetch_model(name)[0])
    context, keys = min(model.context_length, 4096), Keys(secrets.token_hex(16), secrets.token_hex(16))
    args = {"constrained_json_disable_any_whitespace": True}  # A small model would write spaces without end.
    spec = EngineSpec(model, "float32", "cpu", 1, context, 4 * context, 32, START_S, version=0, args=args)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "judge.log")
        with closing(EngineWorker(spec, keys, "127.0.0.1", log, {"CUDA_VISIBLE_DEVICES": ""})) as server:
            url, deadline = server.launch(1, 0, None) + "/v1", time.monotonic() + START_S
            while not answers(url, keys.inference):
                if not server.is_running() or time.monotonic() > deadline:
                    raise MilesError(f"The judge did not start:\n{log.read_text(errors='replace')[-5000:]}")
                time.sleep(0.2)
            yield {"JUDGE_URL": url, "JUDGE_KEY": keys.inference}


def answers(url, key):
    request = urllib.request.Request(f"{url}/models", headers={"Authorization": f"Bearer {key}"})
    with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=10):
        return True
    return False


def main(model, *command):
    print(f"Starting {model} as the judge", flush=True)
    with serving(model) as variables, subprocess.Popen(command, env=os.environ | variables) as process:
        # The judge stays until the command has saved its work. Ctrl-C reaches the command by itself.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        return process.wait()


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 2 else __doc__)
    except (MilesError, FileNotFoundError) as error:
        sys.exit(str(error))
