"""Later versions of a model's weights, and a trainer that broadcasts them."""

import copy
import ctypes
import itertools
import pickle
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import Tiny, as_reference
from tests.support.engines import assert_equal_to_reference, generate
from tests.support.processes import all_ready, wait_until


def trained(tiny, folder, seed=1):
    """A copy of a float32 checkpoint with noise on every tensor, a draft layer's too."""
    shutil.copytree(tiny.path, folder)
    random = torch.Generator().manual_seed(seed)
    for path in Path(folder).glob("*.safetensors"):
        tensors = load_file(path)
        noisy = {name: x + 0.03 * torch.randn(x.shape, generator=random) for name, x in sorted(tensors.items())}
        save_file(noisy, path, {"format": "pt"})
    return Tiny(
        Path(folder), as_reference(type(tiny.model).from_pretrained(folder, config=copy.deepcopy(tiny.model.config)))
    )


def assert_all_serve(llm, model):
    """Wait until every replica is ready, and check that each answers with this model's weights."""

    def generated():
        return [replica["generation_tokens"] for replica in llm.status()["replicas"]]

    wait_until(lambda: all_ready(llm.status()), 180)
    before = generated()
    assert_equal_to_reference(model, generate(llm, model.prompts(*[20] * 8), max_tokens=3))
    assert all(now > count for now, count in zip(generated(), before, strict=True))


@torch.no_grad()
def reference_experts(model, tokens):
    """[tokens, layers, top k], sorted: what transformers' experts are called with. A dense layer has zeros."""
    layers = model.get_decoder().layers
    chosen = torch.zeros(len(tokens), len(layers), model.config.num_experts_per_tok, dtype=torch.int64)
    with ExitStack() as hooks:
        for index, layer in enumerate(layers):

            def record(_, inputs, index=index):
                chosen[:, index] = inputs[1].sort().values

            if hasattr(layer.mlp, "experts"):
                hooks.enter_context(layer.mlp.experts.register_forward_pre_hook(record))
        model(torch.tensor([tokens]), use_cache=False)
    return chosen.numpy()


def build_library(source, folder, *flags):
    library = Path(folder) / f"{source}.so"
    path = Path(__file__).with_name(f"{source}.c")
    subprocess.run(["cc", "-shared", "-fPIC", *flags, "-o", library, path], check=True)
    return str(library)


class ncclUniqueId(ctypes.Structure):
    """As vLLM declares it, so that it pickles alike."""

    _fields_ = (("internal", ctypes.c_byte * 128),)


def packed(tensors, capacity):
    """The chunks of vLLM's packed broadcast."""
    stream = bytearray()
    is_data = []
    for tensor in tensors:
        padding = -len(stream) % 16
        data = tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        stream += bytes(padding) + data
        is_data += [False] * padding + [True] * len(data)
    for start in range(0, len(stream), capacity):
        stop = min(start + capacity, len(stream))
        while not is_data[stop - 1]:
            stop -= 1
        yield stream[start:stop]


class Trainer:
    """Rank 0 of a group over nccl.c, whose id is a folder and whose broadcasts are files in that."""

    def __init__(self, server, folder, capacity=None):
        self._server = server
        self._folder = Path(folder)
        self._folder.mkdir()
        self._capacity = capacity
        self._broadcasts = itertools.count()
        world_size = server.call("/get_world_size")[1]["world_size"] + 1
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        info = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": world_size}
        if capacity:
            info |= {"packed": True, "packed_buffer_size_bytes": capacity}
        with ThreadPoolExecutor(1) as pool:
            joining = pool.submit(server.call, "/init_weight_transfer_engine", {"init_info": info})
            options = {"timeout": timedelta(seconds=60), "master_listen_fd": listener.detach(), "use_libuv": False}
            self._store = dist.TCPStore("127.0.0.1", port, world_size, is_master=True, **options)
            unique_id = ncclUniqueId.from_buffer_copy(bytes(self._folder).ljust(128, b"\0"))
            self._store.set("broadcast_from/0/0", pickle.dumps(unique_id))
            assert joining.result()[0] == 200, joining.result()
        joined = {path.name for path in self._folder.iterdir()}
        assert joined == {f"rank {rank} of {world_size} has summed" for rank in range(1, world_size)}

    def send(self, tensors):
        """Post one part of an update. Returns the status and the body."""
        values = tensors.values()
        chunks = packed(values, self._capacity) if self._capacity else (x.numpy().tobytes() for x in values)
        for chunk in chunks:
            (self._folder / str(next(self._broadcasts))).write_bytes(chunk)
        info = {
            "names": list(tensors),
            "dtype_names": [str(x.dtype).removeprefix("torch.") for x in values],
            "shapes": [list(x.shape) for x in values],
        }
        return self._server.call("/update_weights", {"update_info": info})
