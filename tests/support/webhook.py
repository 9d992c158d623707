"""A receiver of notifications that keeps what it gets."""

import http.server
import json
import threading

SECRET = "s3cret-T0KEN"


class Webhook:
    def __init__(self, host="127.0.0.1"):
        self.messages = []
        self.requests = []  # the path and the headers of every request, answered or not
        self.status = 200
        self.may_answer = threading.Event()
        self.may_answer.set()
        webhook = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                message, status = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), webhook.status
                webhook.requests.append((self.path, self.headers))
                webhook.may_answer.wait()
                if status == 200:
                    webhook.messages.append(message)
                self.send_response(status, SECRET)
                self.send_header("Location", "/moved")
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *arguments):
                pass

        self._server = http.server.ThreadingHTTPServer((host, 0), Handler)
        self._server.handle_error = lambda *arguments: None  # A sender may have ended before the answer.
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        self.url = f"http://{host}:{self._server.server_address[1]}/hook/{SECRET}"
        self.apprise_url = self.url.replace("http", "json", 1)

    def told(self):
        return [(message["kind"], message["event"], message["severity"]) for message in self.messages]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.may_answer.set()
        self._server.shutdown()
        self._server.server_close()
