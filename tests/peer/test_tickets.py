import json
import time

import pytest

from dist_engine.config.hosts import SECRET
from dist_engine.engine.tickets import TICKET_SECONDS, Redeemed, TicketSigner, params_with
from dist_engine.protocol import Prompt

STORES = ["tcp://10.77.0.1:5600", "tcp://10.77.0.2:5600"]
PROMPT = Prompt.of([1, 2, 3], salt=b"key")
SIGNER = TicketSigner(b"secret")


def as_a_router_passes_them(*tickets):
    return json.loads(json.dumps(params_with(tickets), sort_keys=True))


def test_each_prompt_finds_its_own_stores_on_a_server_with_the_same_secret(monkeypatch):
    monkeypatch.setenv(SECRET, "ours")
    other = Prompt.of([4])
    prefill = TicketSigner.of_cluster()
    params = as_a_router_passes_them(prefill.issue(PROMPT, STORES), prefill.issue(other, STORES[1:]))
    assert TicketSigner.of_cluster().redeem(params, [other, PROMPT]) == [Redeemed(STORES[1:]), Redeemed(STORES)]

    monkeypatch.setenv(SECRET, "theirs")
    assert TicketSigner.of_cluster().redeem(params, [PROMPT]) == [Redeemed([], "no_ticket")]


@pytest.mark.parametrize("prompt", [Prompt.of([1, 2, 4], b"key"), Prompt.of([1, 2], b"key"), Prompt.of([1, 2, 3])])
def test_a_ticket_is_for_one_prompt_under_one_api_key(prompt):
    params = as_a_router_passes_them(SIGNER.issue(PROMPT, STORES))
    assert SIGNER.redeem(params, [prompt]) == [Redeemed([], "no_ticket")]

    params["tickets"][0]["prompt_id"] = SIGNER.issue(prompt, STORES).prompt_id
    assert SIGNER.redeem(params, [prompt]) == [Redeemed([], "forged")]


@pytest.mark.parametrize(
    "change",
    [
        {"stores": STORES[:1]},
        {"stores": [",".join(STORES)]},
        {"stores": ["\ud800"]},
        {"stores": STORES[0]},
        {"expires": 2**40},
        {"expires": 10**5000},
        {"signature": ""},
        {"signature": "é" * 64},
        {"signature": None},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_changed_ticket_names_no_store(change):
    params = as_a_router_passes_them(SIGNER.issue(PROMPT, STORES))
    params["tickets"][0] |= change
    assert SIGNER.redeem(params, [PROMPT]) == [Redeemed([], "forged")]


@pytest.mark.parametrize("params", ["text", [1], {"tickets": [[]]}, {"remote_host": "10.77.0.3", "remote_port": 1}])
def test_params_of_another_shape_name_no_store(params):
    assert SIGNER.redeem(params, [PROMPT, PROMPT]) == [Redeemed([], "forged")] * 2


def test_a_ticket_expires(monkeypatch):
    params = as_a_router_passes_them(SIGNER.issue(PROMPT, STORES))
    later = time.time() + TICKET_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert SIGNER.redeem(params, [PROMPT]) == [Redeemed([], "expired")]
