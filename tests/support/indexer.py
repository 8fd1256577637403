"""A router's view of one replica, from the wire format of KV events alone. It imports nothing of the engine."""

import random
from collections import defaultdict

import zmq
from msgspec import msgpack

from tests.support.processes import free_port

END_OF_REPLAY = [b"", b"", b"\xff" * 8, b""]


class Indexer:
    """As llm-d's does, it names blocks by their tokens, and forgets a hash that the first group holds nowhere.

    `num_groups` and `window` are what events do not say: a group with no block yet, and a lone group's window.
    """

    def __init__(self, num_groups=1, window=None):
        self.num_groups, self.only_window = num_groups, window
        self.kinds, self.block_size = {}, None
        self.held = defaultdict(dict)  # (medium, group) -> the engine's hash -> the salt and tokens up to its end
        self.num_dropped = self.num_removed = self.num_tokens_read = 0

    def apply(self, events):
        for event in events:
            if event["type"] == "AllBlocksCleared":
                self.held.clear()
            elif event["type"] == "BlockRemoved":
                for block in event["block_hashes"]:
                    del self.held[event["medium"], event.get("group_idx", 0)][block]
                    self.num_removed += 1
            else:
                assert event["type"] == "BlockStored"
                self._store(event)

    def _store(self, event):
        group = event.get("group_idx", 0)
        self.kinds[group] = event.get("kv_cache_spec_kind"), event.get("kv_cache_spec_sliding_window", self.only_window)
        self.block_size = event["block_size"]
        names = self._names(event, group)
        if None in names:
            self.num_dropped += 1
            return
        held = self.held[event["medium"], group]
        assert held.keys().isdisjoint(event["block_hashes"]), "llm-d counts a block that is stored twice"
        assert all(0 < block < 2**64 for block in event["block_hashes"])
        held.update(zip(event["block_hashes"], names, strict=True))

    def _names(self, event, group):
        tokens, size, parent = event["token_ids"], event["block_size"], event["parent_block_hash"]
        self.num_tokens_read += len(tokens)
        if not tokens:
            return [self._known(block, group) for block in event["block_hashes"]]
        first_keys = (event.get("extra_keys") or [None])[0]
        salt = next((key for key in first_keys or () if isinstance(key, str)), None)  # it does not tell images apart
        start = (salt,) if parent is None else self._known(parent, 0)
        return [start and (*start, *tokens[:end]) for end in range(size, len(tokens) + 1, size)]

    def _known(self, block, wanted_group):
        found = [held[block] for (_, group), held in self.held.items() if group == wanted_group and block in held]
        return found[0] if found else None

    def cached_tokens(self, prompt, salt=None, media=("GPU", "CPU", "STORAGE")):
        """The longest prefix from which every group can go on. A prompt's last token is always computed."""
        if len(self.kinds) < self.num_groups:
            return 0
        ends = range(self.block_size, len(prompt), self.block_size)
        usable = set(ends)
        for group, (kind, window) in self.kinds.items():
            names = {name for medium in media for name in self.held[medium, group].values()}
            missing = [end for end in ends if (salt, *prompt[:end]) not in names]
            reach = 1 if kind == "mamba" else window - 1 if window else len(prompt)  # the tokens before a hit's end
            usable = {hit for hit in usable if not any(hit - reach < end <= hit for end in missing)}
        return max(usable, default=0)


class Subscriber:
    """Gets one replica's batches, and checks that their numbers have no gap."""

    def __init__(self, replay_endpoint, replica=0, **indexer):
        self.indexer, self.next_number, self.replica = Indexer(**indexer), 0, replica
        self.replay_endpoint = replay_endpoint
        self.events = []

    def take(self, topic, number, payload):
        assert int.from_bytes(number, "big") == self.next_number
        self.next_number += 1
        _, events, replica = msgpack.decode(payload)
        assert replica == self.replica
        self.events += events
        self.indexer.apply(events)

    def catch_up(self):
        for frames in replay(self.replay_endpoint, self.next_number):
            self.take(*frames)
        assert self.indexer.num_dropped == 0
        return self.indexer


def open_socket(kind):
    socket = zmq.Context.instance().socket(kind)
    socket.linger, socket.rcvtimeo = 0, 30_000
    return socket


def replay(endpoint, first):
    """The topic, number and payload of each batch from `first` on."""
    with open_socket(zmq.DEALER) as dealer:
        dealer.connect(endpoint)
        dealer.send_multipart([b"", first.to_bytes(8, "big")])
        replies = list(iter(dealer.recv_multipart, END_OF_REPLAY))
    assert all(frames[0] == b"" for frames in replies)
    return [frames[1:] for frames in replies]


def loopback():
    return f"tcp://127.0.0.1:{free_port()}"


def events_config(folder, **changes):
    """The flag's JSON, with socket files in this folder."""
    endpoints = {"endpoint": f"ipc://{folder}/live", "replay_endpoint": f"ipc://{folder}/replay"}
    return {"enable_kv_cache_events": True} | endpoints | changes


def branching_prompts(count, scale=1):
    """Each continues some of an earlier one, and has fewer than `scale` times 80 tokens."""
    rng = random.Random(0)
    prompts = [[]]
    for _ in range(count):
        shared = rng.choice(prompts)[: rng.randrange(16, 40) * scale]
        prompts.append(shared + rng.choices(range(200), k=rng.randrange(20, 40) * scale))
    return prompts[1:]
