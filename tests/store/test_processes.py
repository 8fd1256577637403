"""The store under real servers: replicas that are killed, hosts, and a disk that is damaged and filled."""

import json
import os
import random
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from dist_engine.config.hosts import SECRET
from tests.support.checkpoints import reference_logprobs
from tests.support.faults import FAULTY
from tests.support.hosts import HEAD, WORKER, two_hosts
from tests.support.processes import COMMAND, all_ready, is_running, pids_of, wait_until
from tests.support.servers import Server, streamed_tokens
from tests.support.stores import await_settled, checked_hit, entry_files, on_disk, store_pids

pytestmark = pytest.mark.slow
FAULTS = int(os.environ.get("FAULTS", 8))


def disk_flags(folder, **options):
    return "--kv-transfer-config", json.dumps(on_disk(folder, **options)["kv_transfer_config"])


def test_a_moved_request_computes_only_its_last_tokens_and_keys_stay_apart(tiny, tmp_path):
    flags = ("-dp", 2, "--kv-offloading-size", 0.01, "--api-key", "a", "b", "--attention-backend", FAULTY)
    first, second = tiny().prompts(100, 300)
    with Server(tiny(), *flags, key="a", env={"FAULT_DIR": str(tmp_path)}) as server:
        assert checked_hit(server, tiny(), first, {"X-data-parallel-rank": "0"}) == 0
        await_settled(server)
        assert checked_hit(server, tiny(), first, {"X-data-parallel-rank": "1", "Authorization": "Bearer b"}) == 0
        assert checked_hit(server, tiny(), first, {"X-data-parallel-rank": "1"}) == 96

        stream = server.complete(second, 200, stream=True)
        chunks = [next(stream) for _ in range(70)]
        (busy,) = [replica for replica in server.status()["replicas"] if replica["running"]]
        os.kill(busy["workers"][0]["pid"], signal.SIGKILL)
        tokens = streamed_tokens([*chunks, *stream])
        assert tokens == reference_logprobs(tiny().model, second + tokens)[299:-1].argmax(dim=1).tolist()
        assert server.metric("dist_engine:store_hit_tokens_total", tier="cpu") >= 96 + 352

        wait_until(lambda: all_ready(server.status()))
        assert checked_hit(server, tiny(), first, {"X-data-parallel-rank": str(busy["rank"])}) == 96
        (store,) = store_pids(server.status())
        server.process.kill()
        wait_until(lambda: not is_running(store), 10)


ACROSS_HOSTS = [("qwen3_5", ["-tp", 2, "-dcp", 2]), ("gpt_oss", ["-pp", 2]), ("llama", ["-tp", 2])]


@pytest.mark.parametrize(("family", "layout"), ACROSS_HOSTS[: None if os.environ.get("FULL_SWEEP") else 1], ids=str)
def test_a_replica_across_hosts_finds_its_history_after_a_restart(tiny, family, layout):
    model = tiny(family)
    flags = [*layout, "--nnodes", 2, "--master-addr", HEAD, "--kv-offloading-size", 0.05]
    env = {SECRET: "a test's own secret"}
    (prompt,) = model.prompts(203)
    with two_hosts() as hosts:
        headless = ["serve", model.path, "--headless", "--device", "cpu", "--node-rank", 1]
        hosts.start(WORKER, *COMMAND, *headless, *flags, env=env)
        with Server(model, *flags, env=env) as server:
            assert checked_hit(server, model, prompt) == 0
            await_settled(server)
            os.kill(pids_of(server.status())[0], signal.SIGKILL)
            wait_until(lambda: server.status()["replicas"][0]["restarts"])
            assert checked_hit(server, model, prompt) == 192


@contextmanager
def small_disk(folder):
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "small", folder], capture_output=True)
    if mounted.returncode:
        pytest.skip("needs the right to mount a small disk")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


class Faults:
    def __init__(self, server, folder):
        self._server, self._folder, self._rng = server, folder, random.Random(0)

    def kill_a_rank(self):
        wait_until(lambda: all_ready(self._server.status()), 120)
        busiest = max(self._server.status()["replicas"], key=lambda replica: replica["running"] + replica["waiting"])
        with suppress(ProcessLookupError, IndexError):
            os.kill(busiest["workers"][0]["pid"], signal.SIGKILL)

    def damage_files(self):
        for path in entry_files(self._folder / "dist-engine"):
            if self._rng.random() < 0.2:
                with suppress(OSError), path.open("r+b") as file:
                    file.seek(self._rng.randrange(4096))
                    file.write(b"\xff" * 8)  # a NaN

    def fill_the_disk(self):
        with suppress(OSError):
            (self._folder / "filler").write_bytes(bytes(4 << 20))

    def free_the_disk(self):
        (self._folder / "filler").unlink(missing_ok=True)

    def run(self, count):
        kinds = [self.kill_a_rank, self.damage_files, self.fill_the_disk, self.free_the_disk]
        for fault in (kinds + self._rng.choices(kinds, k=count))[:count]:
            time.sleep(self._rng.uniform(0.5, 1.5))
            fault()


@pytest.mark.timeout(600 + 30 * FAULTS)
def test_under_kills_and_a_bad_disk_no_reply_is_wrong_and_nothing_leaks(tiny, tmp_path):
    """The caches are so small that nearly every request saves and loads, so the kills land in those."""
    model = tiny("gpt_oss")
    prompts = model.prompts(*range(100, 220, 10))
    flags = ("-dp", 2, "--num-gpu-blocks-override", 32, "--max-model-len", 256, *disk_flags(tmp_path, size=1 << 18))
    with small_disk(tmp_path), Server(model, *flags) as server, ThreadPoolExecutor(4) as pool:
        faults = pool.submit(Faults(server, tmp_path).run, FAULTS)

        def client(seed):
            rng = random.Random(seed)
            while not faults.done():
                checked_hit(server, model, rng.choice(prompts) + rng.choices(range(256), k=rng.choice([0, 17])))

        list(pool.map(client, range(3)))
        faults.result()
        await_settled(server)
        assert server.metric("dist_engine:request_failovers_total") > 0
        assert server.metric("dist_engine:store_failures_total", tier="disk") > 0
        for tier in ("cpu", "disk"):
            assert server.metric("dist_engine:store_hit_tokens_total", tier=tier) > 0
        # The store can be filled anew only if the dead replicas have left no pin.
        for fresh in model.prompts(*[241] * 6, seed=1):
            checked_hit(server, model, fresh, {"X-data-parallel-rank": "0"})
        await_settled(server)
        assert checked_hit(server, model, fresh, {"X-data-parallel-rank": "1"}) == 240
