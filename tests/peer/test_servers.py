"""A prefill and a decode server on separate hosts, over real NIXL: behind vllm-router, and under faults."""

import copy
import os
import random
import select
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.client import HTTPException

import anthropic
import openai
import psutil
import pytest

from tests.support.hosts import HEAD, WORKER
from tests.support.peers import FIRST_HALF, PeerServer, hosts_with_nixl, nixl_flags, nixl_process_under
from tests.support.processes import COMMAND, wait_until
from tests.support.stores import await_settled, checked_hit

pytestmark = pytest.mark.slow
FAULTS = int(os.environ.get("FAULTS", 4))
KEYS = ("--api-key", "a", "b")
FETCHED = "dist_engine:store_hit_tokens_total"
REJECTED = "dist_engine:kv_transfer_rejections_total"


@pytest.fixture
def hosts():
    with hosts_with_nixl() as hosts:
        yield hosts


def first_half(prefill, prompt):
    """Return the `kv_transfer_params` of a prompt that the prefill server has computed."""
    body = {"prompt": prompt, "max_tokens": 1, "kv_transfer_params": FIRST_HALF}
    status, reply = prefill.call("/v1/completions", body)
    if status != 200:
        raise ConnectionError(reply)
    return reply["kv_transfer_params"]


def start_router(hosts, prefill, decode):
    flags = ["--vllm-pd-disaggregation", "--prefill", prefill.url, "--decode", decode.url]
    router = hosts.start(HEAD, "vllm-router", "--port", 30000, "--worker-startup-check-interval", 1, *flags)

    def is_listening():
        assert router.poll() is None, router.log.read_text()
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", 30000)) == 0

    wait_until(is_listening)
    return "http://127.0.0.1:30000"


def replies_on_every_route(url):
    """Return the text of each route's reply, streamed and not. Each has a prompt of its own."""
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="a", max_retries=0)
    messages_client = anthropic.Anthropic(base_url=url, auth_token="a", max_retries=0)
    prompts = (f"{number}: " + "one two three " * 8 for number in range(8))
    greedy = {"model": "m", "extra_body": {"temperature": 0}}

    def chat():
        return greedy | {"messages": [{"role": "user", "content": next(prompts)}], "max_tokens": 8}

    def completion():
        return greedy | {"prompt": next(prompts), "max_tokens": 8}

    def response():
        return greedy | {"input": next(prompts), "max_output_tokens": 16}

    texts = [
        client.chat.completions.create(**chat()).choices[0].message.content,
        "".join(part.choices[0].delta.content or "" for part in client.chat.completions.create(**chat(), stream=True)),
        client.completions.create(**completion()).choices[0].text,
        "".join(part.choices[0].text for part in client.completions.create(**completion(), stream=True)),
        client.responses.create(**response()).output_text,
        "".join(getattr(event, "delta", "") for event in client.responses.create(**response(), stream=True)),
        messages_client.messages.create(**chat()).content[0].text,
    ]
    with messages_client.messages.stream(**chat()) as stream:
        return [*texts, stream.get_final_text()]


@pytest.mark.skipif(not shutil.which("vllm-router", path=os.path.dirname(COMMAND[0])), reason="needs vllm-router")
def test_vllm_router_runs_every_route_through_both_servers(tiny, hosts):
    with (
        PeerServer(hosts, WORKER, "kv_producer", tiny(), *KEYS, "-tp", 2, key="a") as prefill,
        PeerServer(hosts, HEAD, "kv_consumer", tiny(), *KEYS, key="a") as decode,
    ):
        prefill.await_serving()
        decode.await_serving()
        routed = replies_on_every_route(start_router(hosts, prefill, decode))
        await_settled(decode)
        assert prefill.metric("vllm:generation_tokens_total") == len(routed)
        computed = decode.metric("vllm:prompt_tokens_total") - decode.metric(FETCHED, tier="peer")
        assert computed <= 16 * len(routed)
        assert decode.metric("dist_engine:store_failures_total") == 0
        assert all(routed) and routed == replies_on_every_route(prefill.url)


def test_a_replica_on_two_hosts_hands_over_to_one_on_one_host_and_back(tiny, hosts):
    model = tiny("qwen3_5")
    layout = ["--nnodes", 2, "--master-addr", HEAD, "-tp", 2, "-dcp", 2]
    headless = ["serve", model.path, "--headless", "--device", "cpu", "--node-rank", 1]
    hosts.start(WORKER, *COMMAND, *headless, *layout, *nixl_flags("kv_both"))
    with (
        PeerServer(hosts, HEAD, "kv_both", model) as single,
        PeerServer(hosts, HEAD, "kv_both", model, *layout) as spanning,
    ):
        single.await_serving()
        spanning.await_serving()
        there, back = model.prompts(203, 203)
        assert checked_hit(spanning, model, there, kv_transfer_params=first_half(single, there)) == 192
        assert checked_hit(single, model, back, kv_transfer_params=first_half(spanning, back)) == 192


class PrefillHost:
    """Keeps a prefill server running, and breaks it in each way in turn."""

    def __init__(self, hosts, model, decode, cleanup):
        self._start = lambda: cleanup.enter_context(PeerServer(hosts, WORKER, "kv_producer", model, *KEYS, key="a"))
        self._decode = decode
        self._restart()

    def _restart(self):
        started = self._start()
        started.await_serving()
        self.server = started

    def kill_the_server(self):
        self.server.process.kill()
        self._restart()

    def kill_its_nixl(self):
        with suppress(ValueError, psutil.Error):  # it is being started again
            nixl_process_under(self.server.process.pid).kill()

    def kill_the_decode_servers_nixl(self):
        with suppress(ValueError, psutil.Error):
            nixl_process_under(self._decode.process.pid).kill()

    def kill_a_decode_replica(self):
        wait_until(lambda: all(replica["state"] == "ready" for replica in self._decode.status()["replicas"]), 120)
        busiest = max(self._decode.status()["replicas"], key=lambda replica: replica["running"] + replica["waiting"])
        psutil.Process(busiest["workers"][0]["pid"]).kill()

    def run_faults(self, count):
        rng = random.Random(0)
        kinds = [
            self.kill_its_nixl,
            self.kill_a_decode_replica,
            self.kill_the_decode_servers_nixl,
            self.kill_the_server,
        ]
        for fault in (kinds + rng.choices(kinds, k=count))[:count]:
            time.sleep(rng.uniform(0.5, 1.5))
            fault()


def forged(params, port):
    changed = copy.deepcopy(params)
    changed["tickets"][0]["stores"] = [f"tcp://{HEAD}:{port}/0"]
    return changed | {"remote_host": HEAD, "remote_port": port}


@pytest.mark.timeout(600 + 60 * FAULTS)
def test_under_kills_and_bad_params_no_reply_is_wrong_nothing_leaks_and_no_forged_address_is_contacted(tiny, hosts):
    model = tiny("gpt_oss")
    with ExitStack() as cleanup:
        decoy = cleanup.enter_context(socket.create_server((HEAD, 0)))
        decode = cleanup.enter_context(PeerServer(hosts, HEAD, "kv_consumer", model, *KEYS, "-dp", 2, key="a"))
        prefill = PrefillHost(hosts, model, decode, cleanup)
        decode.await_serving()
        (stale_prompt,) = model.prompts(100, seed=1)
        stale_params = first_half(prefill.server, stale_prompt)
        pool = cleanup.enter_context(ThreadPoolExecutor(3))
        faults = pool.submit(prefill.run_faults, FAULTS)

        def client(seed):
            rng = random.Random(seed)
            while not faults.done():
                prompt, other = (rng.choices(range(256), k=rng.randrange(40, 200)) for _ in range(2))
                try:
                    params = first_half(prefill.server, prompt)
                except (OSError, HTTPException):
                    time.sleep(0.2)
                    continue
                other_key = {"Authorization": "Bearer b"}
                assert checked_hit(decode, model, prompt, other_key, kv_transfer_params=params) == 0
                assert checked_hit(decode, model, other, kv_transfer_params=params) == 0
                params = rng.choice([params, params, forged(params, decoy.getsockname()[1])])
                checked_hit(decode, model, prompt, kv_transfer_params=params)

        list(pool.map(client, range(2)))
        faults.result()
        assert checked_hit(decode, model, stale_prompt, kv_transfer_params=stale_params) == 0
        first, second = model.prompts(100, 100, seed=2)
        assert checked_hit(decode, model, first, kv_transfer_params=first_half(prefill.server, first)) == 96
        params = forged(first_half(prefill.server, second), decoy.getsockname()[1])
        assert checked_hit(decode, model, second, kv_transfer_params=params) == 0

        await_settled(prefill.server)
        await_settled(decode)
        assert decode.metric("dist_engine:store_failures_total", tier="peer") > 0
        assert decode.metric(REJECTED, reason="forged") > 0
        assert decode.metric(REJECTED, reason="no_ticket") > 0
        assert select.select([decoy], [], [], 0)[0] == []
