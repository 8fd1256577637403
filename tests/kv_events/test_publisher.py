"""The flag, and the two sockets."""

import socket
import time
from contextlib import closing

import pytest
import zmq
from msgspec import msgpack

from dist_engine.config.kv_events import read_kv_events, replica_endpoint
from dist_engine.errors import Refusal
from dist_engine.kv_events.publisher import EventPublisher, Publishers
from tests.support.indexer import END_OF_REPLAY, events_config, loopback, open_socket, replay
from tests.support.processes import wait_until


def publisher_for(config, replica=0):
    return closing(EventPublisher(read_kv_events(config, replica + 1), replica))


def numbers(batches):
    return [int.from_bytes(number, "big") for _, number, _ in batches]


def join(subscriber, publisher):
    """Publish until the subscription has taken hold. Returns the frames of the first batch that arrives."""
    subscriber.subscribe(b"")
    wait_until(lambda: publisher.publish(msgpack.encode(["hello"])) or subscriber.poll(20))
    return subscriber.recv_multipart()


@pytest.mark.parametrize(
    "given", [None, {}, {"publisher": "zmq"}, {"enable_kv_cache_events": True, "publisher": "null"}]
)
def test_events_are_off_as_in_vllm(given):
    assert read_kv_events(given, 1) is None


@pytest.mark.parametrize(
    "changes, named",
    [
        ({"snapshot_endpoint": "tcp://*:1"}, "snapshot_endpoint"),
        ({"publisher": "kafka"}, "publisher"),
        ({"hwm": -1}, "hwm"),
        ({"endpoint": "inproc://events"}, "inproc"),
        ({"endpoint": "tcp://*:*"}, "port from 1 to 65534"),
        ({"replay_endpoint": "tcp://*:65535"}, "replay_endpoint"),
        ({"replay_endpoint": "tcp://*:5558"}, "at least 2 apart"),
    ],
)
def test_a_field_that_cannot_work_is_refused_by_name(changes, named):
    with pytest.raises(Refusal, match=named):
        read_kv_events({"enable_kv_cache_events": True} | changes, 2)


def test_each_replica_has_its_own_endpoint():
    assert replica_endpoint("tcp://*:5557", 3) == "tcp://*:5560"
    assert replica_endpoint("tcp://[::1]:5557", 1) == "tcp://[::1]:5558"
    assert [replica_endpoint("ipc:///run/kv", replica) for replica in (0, 1)] == ["ipc:///run/kv", "ipc:///run/kv_dp1"]


def test_a_publisher_connects_to_a_host_and_sends_topic_number_and_batch(tmp_path):
    with open_socket(zmq.SUB) as subscriber:
        port = subscriber.bind_to_random_port("tcp://127.0.0.1")
        config = events_config(tmp_path, endpoint=f"tcp://127.0.0.1:{port - 1}", topic="kv@pod@m")
        with publisher_for(config, replica=1) as publisher:
            topic, number, payload = join(subscriber, publisher)
            assert [topic, number, payload] in replay(f"ipc://{tmp_path}/replay_dp1", 0)
    assert (topic, len(number)) == (b"kv@pod@m", 8)
    assert msgpack.decode(payload) == [pytest.approx(time.time(), abs=60), ["hello"], 1]


def test_a_server_that_stops_says_that_its_cache_is_gone(tmp_path):
    with open_socket(zmq.SUB) as subscriber:
        with publisher_for(events_config(tmp_path)) as publisher:
            subscriber.connect(f"ipc://{tmp_path}/live")
            join(subscriber, publisher)
        wait_until(lambda: msgpack.decode(subscriber.recv_multipart()[2])[1] == [{"type": "AllBlocksCleared"}])


def test_replay_gives_the_kept_batches_from_a_number_on(tmp_path):
    endpoint = loopback()
    with publisher_for(events_config(tmp_path, replay_endpoint=endpoint, buffer_steps=3000)) as publisher:
        for _ in range(3010):
            publisher.publish(b"\x90")
        assert numbers(replay(endpoint, 3008)) == [3008, 3009]
        assert numbers(replay(endpoint, 0)) == list(range(10, 3010))
        assert replay(endpoint, 3010) == []


def test_a_malformed_replay_request_is_ignored(tmp_path):
    with publisher_for(events_config(tmp_path)) as publisher, open_socket(zmq.DEALER) as dealer:
        publisher.publish(b"\x90")
        dealer.connect(f"ipc://{tmp_path}/replay")
        for frames in ([b""], [b"", b"0"], [b"", bytes(8), b""], [b"", (1).to_bytes(8, "big")]):
            dealer.send_multipart(frames)
        assert dealer.recv_multipart() == END_OF_REPLAY


def test_a_subscriber_that_stalls_holds_up_nothing_and_fills_its_gap_by_replay(tmp_path):
    with publisher_for(events_config(tmp_path, hwm=2)) as publisher, open_socket(zmq.SUB) as subscriber:
        subscriber.rcvhwm = 2
        subscriber.connect(f"ipc://{tmp_path}/live")
        seen = numbers([join(subscriber, publisher)])
        for _ in range(200):
            publisher.publish(msgpack.encode([bytes(100_000)]))
        while subscriber.poll(200):
            seen += numbers([subscriber.recv_multipart()])
        first_missed = next(number for number in range(seen[0], 10**6) if number not in seen)
        replayed = numbers(replay(f"ipc://{tmp_path}/replay", first_missed))
    assert len(seen) < 100
    assert replayed == list(range(first_missed, replayed[-1] + 1))
    assert replayed[-1] >= seen[0] + 200


def test_a_port_that_is_taken_is_refused_with_its_replica(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        config = read_kv_events(events_config(tmp_path, replay_endpoint=f"tcp://127.0.0.1:{port}"), 1)
        with pytest.raises(Refusal, match=f"127.0.0.1:{port} .* replica 0: Address already in use"):
            Publishers(config).open(1)
