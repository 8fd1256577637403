import pytest

from dist_engine.config.hosts import SECRET
from dist_engine.config.settings import Settings
from dist_engine.config.store import read_store
from dist_engine.config.transfer import SIDE_CHANNEL_HOST, SIDE_CHANNEL_PORT
from dist_engine.errors import InvalidRequest, Refusal
from dist_engine.preflight.check import survey_backends
from dist_engine.store.peer import requirements
from tests.support.engines import generate, start
from tests.support.peers import FIRST_HALF, connector, with_nixl


def store_of(config, **settings):
    return read_store(Settings.of({"model": "m", "kv_transfer_config": config, **settings}))


def test_with_no_size_the_store_has_4_gib_for_each_rank():
    assert store_of(connector(), tensor_parallel_size=2).memory_bytes == 8 << 30
    assert store_of(connector(), kv_offloading_size=1).memory_bytes == 1 << 30


def test_multi_connector_joins_it_with_offloading():
    offloading = {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": {"cpu_bytes_to_use": 1e9}}
    nixl = connector("kv_consumer") | {"kv_buffer_device": "cuda", "kv_connector_extra_config": {"backends": ["A"]}}
    store = store_of(
        {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": [nixl, offloading]}}
    )
    assert (store.memory_bytes, store.tiers, store.transfer.backends) == (10**9, ["cpu", "peer"], ("A",))
    assert ["kv_buffer_device" in note for note in store.notes] == [True]


@pytest.mark.parametrize(
    "config",
    [
        {"kv_connector": "LMCacheConnectorV1"},
        {"kv_connector": "P2pNcclConnector", "kv_port": 14579},
        {"kv_connector": "NixlConnector", "kv_connector_module_path": "theirs"},
        {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": [{"kv_connector": "Mooncake"}]}},
    ],
)
def test_another_vendors_connector_is_refused_with_ours_as_the_hint(config):
    with pytest.raises(Refusal, match=r"(?s)which this engine lacks.*and NixlConnector for prefill and decode"):
        store_of(config)


@pytest.mark.parametrize(("lacking", "message"), [("secret", f"{SECRET} is not set"), ("nixl", "not installed")])
def test_without_the_secret_or_nixl_a_start_is_refused_and_the_check_has_a_note(
    tiny, monkeypatch, without_interpreter, lacking, message
):
    monkeypatch.setenv(SECRET, " " if lacking == "secret" else "set")
    monkeypatch.setattr(requirements, "find_spec", lambda name: None if lacking == name else name)
    with pytest.raises(Refusal, match=message):
        start(tiny(), **with_nixl())
    survey = survey_backends(Settings.of({"model": str(tiny().path), "device": "cpu", **with_nixl()}))
    assert survey.refusal is None
    assert any(message in note for note in survey.notes)


@pytest.mark.parametrize(
    ("host", "port", "expected"),
    [("", "", "tcp://10.77.0.2:0"), ("localhost", "5600", "tcp://127.0.0.1:5600"), ("::1", "7", "tcp://[::1]:7")],
)
def test_vllms_variables_place_the_side_channel(monkeypatch, host, port, expected):
    monkeypatch.setenv(SIDE_CHANNEL_HOST, host)
    monkeypatch.setenv(SIDE_CHANNEL_PORT, port)
    assert requirements.side_channel_endpoint("10.77.0.2") == expected


@pytest.mark.parametrize(
    ("name", "value"), [(SIDE_CHANNEL_HOST, "0.0.0.0"), (SIDE_CHANNEL_PORT, "65536"), (SIDE_CHANNEL_PORT, "tcp://a")]
)
def test_a_side_channel_that_no_peer_could_reach_is_refused(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(Refusal, match=name):
        requirements.side_channel_endpoint("127.0.0.1")


def test_an_engine_without_the_connector_refuses_the_params(tiny):
    with start(tiny()) as llm, pytest.raises(InvalidRequest, match="needs a server with NixlConnector"):
        generate(llm, [[1, 2]], extra_args={"kv_transfer_params": FIRST_HALF})
