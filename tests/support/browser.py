"""Serves a folder on loopback, and runs a script in one of its pages in headless Chromium."""

import json
import os
import queue
import shutil
import subprocess
import tempfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

CHROMIUM = shutil.which("chromium")

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --no-proxy-server --mute-audio "
    "--autoplay-policy=no-user-gesture-required "
    "--use-fake-device-for-media-stream --use-fake-ui-for-media-stream"
)
_NO_OTHER_HOST = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
_HARNESS = """
<script>
  const report = (value) => fetch("/", { method: "POST", body: JSON.stringify(value) });
  onerror = (message) => report({ error: message });
  onunhandledrejection = ({ reason }) => report({ error: String(reason) });
</script>
<script type="module">report({ value: await (async () => { %s })() });</script>
"""


class _Handler(SimpleHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(204)
        self.end_headers()
        self.server.reports.put(json.loads(body))

    def log_message(self, *arguments):
        pass


def result_of(folder, page, script):
    """What `script`, the body of an async function, returns when it runs after the page's own."""
    Path(folder, "tested.html").write_text(page + _HARNESS % script, encoding="utf-8")
    handler = partial(_Handler, directory=folder)
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile,
    ):
        server.reports = queue.Queue()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = [CHROMIUM, *_FLAGS.split(), _NO_OTHER_HOST, f"--user-data-dir={profile}"]
        command += ["--no-sandbox"] * (os.geteuid() == 0)  # it does not start as root otherwise
        command.append(f"http://127.0.0.1:{server.server_port}/tested.html")
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as browser:
            try:
                report = server.reports.get(timeout=90)
            finally:
                browser.terminate()
                server.shutdown()
    assert "error" not in report, report["error"]
    return report["value"]
