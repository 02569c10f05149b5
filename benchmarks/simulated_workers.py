"""One Ray actor that stands in for every trainer rank, relay, depot and engine of a cluster, and computes nothing.

The driver reaches it as it would the real ones: through Ray's calls and object store, and through HTTP.
"""

import asyncio
import json
import os
import threading
import time
from pathlib import Path

import numpy as np
import ray
from aiohttp import web
from msgspec.structs import replace

from miles.cluster.base import Cluster
from miles.cluster.relay import FAN_OUT
from miles.data.tokenizer import load_tokenizer, turn_text
from miles.engine.depot import LIMITS, Sorter
from miles.engine.pieces import Unpacker, framed

VARIANTS = 61  # Distinct replies. A prime, so that no two of a group are the same.


class SimulatedCluster(Cluster):
    def __init__(self, placement, handle):
        super().__init__(placement)
        self._handle = handle

    def address(self, device):
        return "127.0.0.1"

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

    def __init__(self, model, text, samples, reply_tokens, interval):
        tokenizer = load_tokenizer(model)
        self._samples, self._asked, self._version = samples, 0, "unconfirmed"
        self._replies = [_pieces(text[101 * n :][:reply_tokens], interval, tokenizer) for n in range(VARIANTS)]
        self._stored = [_through_a_depot(each, reply_tokens) for each in self._replies]
        self._ready = threading.Event()
        threading.Thread(target=asyncio.run, args=[self._serve()], daemon=True).start()
        self._ready.wait()

    def train(self, batch):
        return batch.metrics | {"train/skipped": 0}

    def call_all(self, method, args, kwargs):
        return [getattr(self, method.__name__)(*args, **kwargs) for _ in range(FAN_OUT)]

    def call_each(self, method, stored, kwargs):
        results = {each: getattr(self, method.__name__)(ray.get(each), **kwargs) for each in set(stored)}
        return [results[each] for each in stored]

    def format(self, samples):
        return dict.fromkeys(samples, 1)

    def port(self):
        return self._port

    def launch(self, *_):
        return f"http://127.0.0.1:{self._port}"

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

    start = prepare_host_copy = onload = load = offload_optimizer = finish_sync = save_model = forget = write = nothing

    async def _serve(self):
        app = web.Application(client_max_size=1 << 30)
        app.add_routes([web.post("/generate", self._generate), web.post("/controls", self._controls)])
        app.add_routes([web.get("/{route}", self._info)])
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        self._port, self._all_asked = runner.addresses[0][1], asyncio.Event()
        self._ready.set()
        await asyncio.Event().wait()

    async def _info(self, _):
        return web.json_response(self._known())

    def _known(self):
        return {"weight_version": self._version, "max_total_num_tokens": 1 << 20}

    async def _controls(self, request):
        calls = await request.json()
        for _, _, body, _ in calls:
            self._version = json.loads(body or "{}").get("weight_version") or self._version
        info = json.dumps(self._known())
        return web.json_response([[200, '{"success": true}' if body else info, True] for _, _, body, _ in calls])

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
        response, count = web.StreamResponse(), len(body["rid"])
        await response.prepare(request)
        replies = self._stored if LIMITS in body else self._replies
        for own in zip(*(replies[(first + n) % VARIANTS] for n in range(count)), strict=True):
            pieces = [replace(piece, index=n, versions=[self._version]) for n, piece in enumerate(own) if piece]
            ends = pieces and pieces[0].reason
            await response.write(b"".join(framed([each]) for each in pieces) if ends else framed(pieces))
        return response


def _through_a_depot(pieces, limit):
    """For each piece, what reaches the driver, or None."""
    sorter = Sorter(["name"], [limit], {})
    return [next(iter(sorter.passed([piece])), None) for piece in pieces]


def _pieces(ids, interval, tokenizer):
    """A reply as a server packs it."""
    unpacker, pieces = Unpacker((), lambda whole: turn_text(tokenizer, whole, ())), []
    for start in range(0, len(ids), interval):
        own, is_last = ids[start : start + interval], start + interval >= len(ids)
        meta = {
            "weight_version": "",
            "finish_reason": {"type": "length", "length": len(ids)} if is_last else None,
            "completion_tokens": start + len(own),
            "output_token_logprobs": [[float(np.float32(-1 / (3 + token % 997))), token, None] for token in own],
        }
        pieces.append(unpacker.piece({"index": 0, "output_ids": own, "meta_info": meta}))
    return pieces
