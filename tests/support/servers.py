"""A server as its own process, reached over loopback."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import COMMAND, environment, wait_until

# API_PROCESSES=2 runs any test of a server with that many.
API_PROCESSES = ("--api-server-count", os.environ["API_PROCESSES"]) if "API_PROCESSES" in os.environ else ()


class Server:
    """Serves the model under the name "m", on the CPU in float32 unless the flags say otherwise."""

    address = "127.0.0.1"

    def __init__(self, model, *flags, env=None, key=None, command=(*COMMAND, "serve"), wait=True):
        self._log, self.key = tempfile.NamedTemporaryFile(), key  # noqa: SIM115 - closed with the server
        words = [*command, *([getattr(model, "path", model)] if model else []), "--port", 0, "--device", "cpu"]
        words += ["--dtype", "float32", "--served-model-name", "m", *API_PROCESSES, *flags]
        self.process = subprocess.Popen(
            list(map(str, words)),
            env=environment(**env or {}),
            stderr=self._log,
            stdout=self._log,
            start_new_session=True,
        )
        if wait:
            try:
                self.await_serving()
            except BaseException:
                self.__exit__()
                raise

    def await_serving(self):
        self.port = int(self.await_log(r"Serving on \S+:(\d+)")[1])
        self.url = f"http://{self.address}:{self.port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0)

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def await_log(self, pattern):
        wait_until(lambda: re.search(pattern, self.log) or self.process.poll() is not None, 300)
        found = re.search(pattern, self.log)
        assert found, self.log
        return found

    def descendants(self):
        return [child.pid for child in psutil.Process(self.process.pid).children(recursive=True)]

    def rank_pids(self):
        """The process of each rank that runs on this host, by its number, be it ready or not."""
        found = {}
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error):
                found |= {int(word[5:]): child.pid for word in child.cmdline() if word.startswith("rank=")}
        return found

    def open(self, path, body=None, headers=None):
        """The connection, with the request sent."""
        connection = http.client.HTTPConnection(self.address, self.port, timeout=120)
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        bearer = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        connection.request("GET" if body is None else "POST", path, data, bearer | (headers or {}))
        return connection

    def open_half_sent(self, size=100):
        """A socket that has sent a completion's headers, and all but the last byte of its body."""
        client = socket.create_connection((self.address, self.port), timeout=120)
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % size)
        piece = b" " * 65536
        for sent in range(0, size - 1, len(piece)):
            client.sendall(piece[: size - 1 - sent])
        return client

    def call(self, path, body=None, headers=None):
        """The status, and the body as strict JSON if it is JSON."""
        with closing(self.open(path, body, headers)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        is_json = "json" in response.headers.get("content-type", "")
        return response.status, json.loads(text, parse_constant=lambda name: 1 / 0) if is_json else text

    def status(self):
        return self.call("/status")[1]

    def scale(self, size, **body):
        return self.call("/scale_elastic_ep", {"new_data_parallel_size": size, **body})

    def metric(self, name, **labels):
        samples = [
            each for family in text_string_to_metric_families(self.call("/metrics")[1]) for each in family.samples
        ]
        found = [each.value for each in samples if each.name == name and labels.items() <= each.labels.items()]
        assert found, name
        return sum(found)

    def complete(self, prompt, max_tokens=8, temperature=0, stream=False, **extra):
        extra = {"ignore_eos": True, "return_token_ids": True} | extra
        return self.client.completions.create(
            model="m", prompt=prompt, max_tokens=max_tokens, temperature=temperature, stream=stream, extra_body=extra
        )

    def chat(self, messages="Hi", stream=False, **extra):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.client.chat.completions.create(
            model="m", messages=messages, stream=stream, extra_body={"temperature": 0} | extra
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGINT)
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
            self._log.close()


def streamed_tokens(chunks):
    return [token for chunk in chunks for choice in chunk.choices for token in choice.token_ids]


def streamed_text(chunks):
    return "".join(choice.text for chunk in chunks for choice in chunk.choices)
