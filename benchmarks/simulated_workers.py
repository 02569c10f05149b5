"""One Ray actor that stands in for every trainer rank, relay and engine of a cluster, and computes nothing.

The driver reaches it as it would the real ones: through Ray's calls and object store, and through HTTP.
"""

import asyncio
import json
import os
import threading
import time
from pathlib import Path

import numpy as np
from aiohttp import web

from miles.cluster.base import Cluster
from miles.cluster.relay import FAN_OUT

VARIANTS = 61  # Distinct replies. A prime, so that no two of a group are the same.


class SimulatedCluster(Cluster):
    def __init__(self, placement, handle):
        super().__init__(placement)
        self._handle = handle

    def gpu_id(self, device):
        return str(device.index)

    def spawn(self, name, create, device, env, log, deadline_s):
        return self._handle

    async def on_each_node(self, work, env):
        return {}


class Everyone:
    """Replies are cut from `text`, a list of token ids, and streamed `interval` tokens at a time.

    None starts before all `samples` of the step have been asked for, and all end together: the driver's worst case.
    """

    def __init__(self, text, samples, reply_tokens, interval):
        self._samples, self._asked, self._version = samples, 0, "unconfirmed"
        self._replies = [_pieces(text[101 * n :][:reply_tokens], interval) for n in range(VARIANTS)]
        self._ready = threading.Event()
        threading.Thread(target=asyncio.run, args=[self._serve()], daemon=True).start()
        self._ready.wait()

    def train(self, batch):
        datums = [datum for micro_batch in batch.updates[0] for datum in micro_batch.datums]
        assert not any(each.ids.flags.writeable for each in datums), "the tokens are a copy, and not Ray's memory"
        return batch.metrics | {"train/skipped": 0}

    def call_all(self, method, args, kwargs):
        return [getattr(self, method.__name__)(*args, **kwargs) for _ in range(FAN_OUT)]

    def launch(self, *_):
        return self._url

    def is_running(self):
        return True

    def resident_bytes(self):
        """It always falls, as if an engine had freed all that it was asked to."""
        return -time.monotonic_ns() << 30

    def offload(self, _):
        return 0

    def stage(self, *_):
        return os.urandom(1000).hex()  # About the length of a handle.

    def export_hf(self, folder):
        Path(folder, "config.json").touch()

    def nothing(self, *_, **__):
        pass

    start = prepare_host_copy = onload = load = offload_optimizer = finish_sync = save_model = nothing

    async def _serve(self):
        app = web.Application(client_max_size=1 << 30)
        app.add_routes([web.post("/generate", self._generate), web.route("*", "/{route}", self._control)])
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        self._url, self._all_asked = f"http://127.0.0.1:{runner.addresses[0][1]}", asyncio.Event()
        self._ready.set()
        await asyncio.Event().wait()

    async def _control(self, request):
        body = await request.json() if request.can_read_body else {}
        self._version = body.get("weight_version") or self._version
        return web.json_response({"weight_version": self._version, "max_total_num_tokens": 1 << 20})

    async def _generate(self, request):
        body = await request.json()
        if not body.get("stream"):
            return web.json_response([])
        first, everyone = self._asked, self._all_asked
        self._asked += len(body["rid"])
        if self._asked == self._samples:
            self._asked, self._all_asked = 0, asyncio.Event()
            everyone.set()
        await everyone.wait()
        response, version = web.StreamResponse(), self._version.encode()
        await response.prepare(request)
        for pieces in zip(*(self._replies[(first + n) % VARIANTS] for n in range(len(body["rid"]))), strict=True):
            await response.write(
                b"".join(
                    b'%b,"weight_version":"%b"},"index":%d}\n\n' % (piece, version, n) for n, piece in enumerate(pieces)
                )
            )
        return response


def _pieces(ids, interval):
    """A reply's lines as SGLang streams them, but for their last two fields."""
    lines = []
    for start in range(0, len(ids), interval):
        own, is_last = ids[start : start + interval], start + interval >= len(ids)
        meta = {
            "finish_reason": {"type": "length", "length": len(ids)} if is_last else None,
            "completion_tokens": start + len(own),
            "output_token_logprobs": [[float(np.float32(-1 / (3 + token % 997))), token, None] for token in own],
        }
        piece = {"text": "word" * len(own), "output_ids": own, "meta_info": meta}
        lines.append(b"data: " + json.dumps(piece, separators=(",", ":")).encode().removesuffix(b"}}"))
    return lines
