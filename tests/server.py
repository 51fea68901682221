"""A stand-in for an OpenAI-compatible server, on loopback."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

STALL = "a body of which only the headers come"


def completion(text, finish_reason="stop"):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    return 200, json.dumps({"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}})


@contextmanager
def serving(answer):
    """`answer(prompt)` gives a status, a body and any headers. Yields the URL and the requests that came."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append(
                {
                    "path": self.path,
                    "key": self.headers["Authorization"],
                    "headers": str(self.headers),
                    **body,
                }
            )
            status, text, *headers = answer(body["messages"][-1]["content"])
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in dict([("Content-Length", len(text.encode())), *headers]).items():
                    self.send_header(name, value)
                self.end_headers()
                self.rfile.read() if text is STALL else self.wfile.write(text.encode())

        def do_GET(self):
            self.send_error(answer(self.path)[0])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", seen
        finally:
            server.shutdown()
