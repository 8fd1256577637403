"""The lines of `dist-engine generate`, where they have images."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from dist_engine.config.server import ApiSettings
from dist_engine.server import batch
from dist_engine.server.api import Api
from tests.support.engines import start
from tests.support.images import file_of, image_part, picture


@pytest.fixture(scope="module")
def api(vision):
    with start(vision(), allowed_media_domains=["127.0.0.1"]) as llm:
        yield Api(llm._engine, ApiSettings())


def results_of(api, images):
    bodies = [{"messages": [{"role": "user", "content": [image_part(image)]}]} for image in images]
    results = {}
    runner = batch.BatchRunner(api, {"max_tokens": 4, "temperature": 0}, results.__setitem__, log_causes=False)
    runner.run({number: json.dumps(body).encode() for number, body in enumerate(bodies)})
    return [results[number] for number in range(len(images))]


def test_lines_fetch_their_images_side_by_side_and_each_gets_its_own(api):
    all_asked = threading.Barrier(3, timeout=60)

    class Site(BaseHTTPRequestHandler):
        def do_GET(self):
            all_asked.wait()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(file_of(picture(int(self.path[1:]), 32)))

    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as site:
        threading.Thread(target=site.serve_forever).start()
        urls = [f"http://127.0.0.1:{site.server_port}/{width}" for width in (16, 24, 32)]
        try:
            bad, *results = results_of(api, ["data:,broken", *urls])
        finally:
            all_asked.abort()
            site.shutdown()
    assert "is no JPEG" in bad["error"]["message"]
    lengths = [result["usage"]["prompt_tokens"] for result in results]
    assert [length - lengths[0] for length in lengths] == [0, 4, 8]  # a token is 8 by 8 pixels


def test_no_line_starts_while_the_running_ones_hold_too_many_pixels(api, monkeypatch):
    monkeypatch.setattr(batch, "_MAX_PIXEL_BYTES_PER_REPLICA", 2 * 32 * 32 * 3)
    num_running = []
    real_start = batch.BatchRunner._start

    def counting_start(runner, *line):
        real_start(runner, *line)
        num_running.append(len(runner._running))

    monkeypatch.setattr(batch.BatchRunner, "_start", counting_start)
    results = results_of(api, [picture(32, 32)] * 20)
    assert all(result["choices"] for result in results) and max(num_running) <= 2
