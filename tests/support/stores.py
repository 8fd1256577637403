"""Settings for a store, and what an engine says of its own."""

import pytest

from tests.support.checkpoints import reference_logprobs
from tests.support.processes import wait_until

MIB = 1 << 20


def in_memory(size=16 * MIB):
    return {"kv_offloading_size": size / 2**30}


def on_disk(folder, size=16 * MIB, **tier):
    tiers = [{"type": "fs", "root_dir": str(folder), **tier}]
    extra = {"cpu_bytes_to_use": size, "spec_name": "TieringOffloadingSpec", "secondary_tiers": tiers}
    return {"kv_transfer_config": {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": extra}}


def entry_files(folder):
    return sorted(path for path in folder.rglob("*") if not path.is_dir())


def cached(results):
    return [result.num_cached_tokens for result in results]


def store_count(status, field, tier):
    return sum((replica["store"] or {}).get(field, {}).get(tier, 0) for replica in status["replicas"])


def store_pids(status):
    return sorted({worker["store"]["pid"] for replica in status["replicas"] for worker in replica["workers"]})


def await_settled(engine):
    """Wait until every replica is ready, and holds no block and nothing in a store."""

    def is_settled(replica):
        is_idle = replica["state"] == "ready" and replica["kv_cache_usage"] == 0
        return is_idle and replica["store"] and replica["store"]["num_holds"] == 0

    wait_until(lambda: all(map(is_settled, engine.status()["replicas"])))


def checked_hit(server, model, prompt, headers=None, **extra):
    """Return the cached tokens of a completion that equals transformers'."""
    body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "logprobs": 0, "return_token_ids": True}
    status, reply = server.call("/v1/completions", body | {"ignore_eos": True} | extra, headers)
    assert status == 200, reply
    (choice,) = reply["choices"]
    wanted = reference_logprobs(model.model, prompt + choice["token_ids"])[len(prompt) - 1 : -1].max(dim=1).values
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(wanted.tolist(), abs=1e-3)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]
