"""Sleep and updates on a GPU, with the graphs of the start. They measure the card's memory, so they run alone."""

import ctypes
import pickle
import socket
import subprocess
import sys
from ctypes import byref, c_size_t, c_void_p

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from dist_engine.engine.tensor_sender import TensorSender
from dist_engine.errors import EngineFailure
from tests.support.drafters import always_drafting, save_pair
from tests.support.engines import assert_equal_to_reference, generate, start_on_gpu
from tests.support.processes import environment
from tests.support.rl import ncclUniqueId, packed, trained
from tests.support.servers import Server
from tests.support.stores import checked_hit

pytestmark = pytest.mark.gpu
SIZES = {"head_dim": 64}
CAPACITY = 1 << 16


def on_gpu(model):
    return {name: tensor.cuda() for name, tensor in model.model.state_dict().items()}


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_frees_the_memory_and_the_graphs_serve_afterwards(tiny, level):
    model = tiny(**SIZES)
    free_before, _ = torch.cuda.mem_get_info()
    with start_on_gpu(model, enable_sleep_mode=True, num_gpu_blocks_override=None) as llm:
        awake = free_before - torch.cuda.mem_get_info()[0]
        for _ in range(2):
            llm.sleep(level)
            assert free_before - torch.cuda.mem_get_info()[0] < 0.05 * awake
            llm.wake_up()
            assert_equal_to_reference(model, generate(llm, model.prompts(40, 3)))


def test_an_engine_whose_memory_is_taken_wakes_once_that_is_free(tiny):
    model = tiny(**SIZES)
    with start_on_gpu(model, enable_sleep_mode=True, num_gpu_blocks_override=None) as llm:
        llm.sleep()
        taken = torch.empty(torch.cuda.mem_get_info()[0] // 2, dtype=torch.uint8, device="cuda")
        with pytest.raises(EngineFailure, match="cannot take its memory back"):
            llm.wake_up()
        del taken
        torch.cuda.empty_cache()
        llm.wake_up()
        assert_equal_to_reference(model, generate(llm, model.prompts(40)))


def test_tensors_on_the_gpu_go_through_its_memory(tmp_path, monkeypatch):
    pair = save_pair(tmp_path / "pair", "eagle3", **SIZES)
    second = trained(pair.target, tmp_path / "second")
    send_through = TensorSender._send_through
    outcomes = []

    def recording(*arguments):
        outcomes.append(send_through(*arguments))
        return outcomes[-1]

    monkeypatch.setattr(TensorSender, "_send_through", recording)
    drafts = pair.speculative_config | always_drafting(2)
    with start_on_gpu(pair.target, tp=2, enable_sleep_mode=True, speculative_config=drafts) as llm:
        llm.sleep(level=2)
        llm.wake_up(["weights"])
        llm.update_weights(on_gpu(second))
        llm.wake_up(["kv_cache"])
        assert outcomes == [True]
        assert_equal_to_reference(second, generate(llm, second.prompts(40, 3)))


def broadcast(descriptor, port, path):
    """A trainer's process, which makes the NCCL calls that vLLM's trainer side does."""
    nccl = ctypes.CDLL("libnccl.so.2")
    summed = torch.zeros(1, device="cuda")
    store = dist.TCPStore("127.0.0.1", int(port), 2, True, master_listen_fd=int(descriptor), use_libuv=False)
    unique_id = ncclUniqueId()
    assert nccl.ncclGetUniqueId(byref(unique_id)) == 0
    store.set("broadcast_from/0/0", pickle.dumps(unique_id))
    communicator = c_void_p()
    assert nccl.ncclCommInitRank(byref(communicator), 2, unique_id, 0) == 0
    address = c_void_p(summed.data_ptr())
    assert nccl.ncclAllReduce(address, address, c_size_t(1), 7, 0, communicator, None) == 0
    for chunk in packed(load_file(path).values(), CAPACITY):
        data = torch.frombuffer(chunk, dtype=torch.uint8).cuda()
        address = c_void_p(data.data_ptr())
        assert nccl.ncclBroadcast(address, address, c_size_t(len(data)), 1, 0, communicator, None) == 0
        torch.cuda.synchronize()
    sys.stdin.read()  # the group must last until the engine has all


def test_a_trainer_on_the_same_card_sends_its_weights_over_nccl(tiny, tmp_path):
    second = trained(tiny(**SIZES), tmp_path / "second")
    path = second.path / "model.safetensors"
    tensors = load_file(path)
    loopback = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    flags = ("--device", "cuda", "--weight-transfer-config", "{}", "--num-gpu-blocks-override", 256)
    with (
        Server(tiny(**SIZES), *flags, env={"VLLM_SERVER_DEV_MODE": "1", **loopback}) as server,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        port = listener.getsockname()[1]
        command = [sys.executable, "-m", "tests.gpu.test_rl", str(listener.fileno()), str(port), str(path)]
        env = environment(NCCL_HOSTID="trainer", **loopback)
        with subprocess.Popen(command, env=env, pass_fds=[listener.fileno()], stdin=subprocess.PIPE) as trainer:
            try:
                group = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 2}
                group |= {"packed": True, "packed_buffer_size_bytes": CAPACITY}
                assert server.call("/init_weight_transfer_engine", {"init_info": group})[0] == 200
                info = {"names": list(tensors), "dtype_names": ["float32"] * len(tensors)}
                info["shapes"] = [list(tensor.shape) for tensor in tensors.values()]
                assert server.call("/start_weight_update", {})[0] == 200
                assert server.call("/update_weights", {"update_info": info})[0] == 200
                assert server.call("/finish_weight_update", {})[0] == 200
            finally:
                trainer.kill()
        checked_hit(server, second, second.prompts(20)[0])


if __name__ == "__main__":
    broadcast(*sys.argv[1:])
