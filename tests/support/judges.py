"""A stand-in for a judge's server, which gives the answers that a test needs."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


def verdict(grade, why="Because."):
    return json.dumps({"why": why, "grade": grade})


def completion(text, ending="stop"):
    return 200, {"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": ending}]}


def material(body):
    return json.loads(body["messages"][-1]["content"].splitlines()[-1])


def _lowest_grade(body):
    return body["response_format"]["json_schema"]["schema"]["properties"]["grade"]["enum"][0]


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def mock_judge(answer, trial=None):
    """`answer(reply)` gives text, or a status and a body. `trial` is the answer at start-up, which is not recorded."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if (shown := material(body))["prompt"] == "Say hello.":
                given = trial or verdict(_lowest_grade(body))
            else:
                requests.append(SimpleNamespace(path=self.path, key=self.headers["Authorization"], body=body))
                given = answer(shown["reply"])
            status, content = given if isinstance(given, tuple) else completion(given)
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def log_message(self, *_):
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}/v1", requests=requests)
        finally:
            server.shutdown()
