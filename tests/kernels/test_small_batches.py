"""The GEMM for 2 to 8 tokens, split-K, and the choice of a kernel at start-up."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.kernels.choices import chosen_linear, rank_choices
from dist_engine.kernels.registry import linear
from dist_engine.kernels.triton.gemm.unquantized import CANDIDATES, DEEP_CANDIDATES
from dist_engine.parallel.groups import Group, Groups
from dist_engine.parallel.layout import ParallelRank
from dist_engine.worker.gemm_tuning import GraphTimer, time_candidates, tune_gemms
from tests.support.devices import DEVICE, DTYPES, assert_close, randn


@pytest.fixture(autouse=True)
def nothing_chosen(monkeypatch):
    monkeypatch.setattr(rank_choices(), "gemms", {})


@contextmanager
def noting_gemms():
    with rank_choices().record() as recording:
        yield recording.gemms


def choose_gemms(*arguments):
    rank_choices().gemms |= tune_gemms(*arguments)


def assert_equals_float32(name, dtype, tokens, height, depth, activation, has_bias):
    x = randn(tokens, depth + 8, dtype=dtype)[:, :depth]
    weight, bias = (randn(height, depth) / depth**0.5).to(dtype), randn(height, dtype=dtype) if has_bias else None
    wanted = linear.reference(x.float(), weight.float(), bias.float() if has_bias else None, activation)
    assert_close((CANDIDATES | DEEP_CANDIDATES)[name](x, weight, bias, activation), wanted.to(dtype))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("name", ["16 rows", "32 rows"])
@pytest.mark.parametrize(
    "case",
    [(2, 37, 1100, None, True), (8, 64, 1024, None, False), (3, 70, 603, "silu", True), (7, 2, 8, "silu", False)],
)
def test_each_tiling_equals_float32(name, dtype, case):
    assert_equals_float32(name, dtype, *case)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["16 rows", "32 rows"])
@pytest.mark.parametrize(
    "shape", [(4608, 3584, None), (37888, 3584, "silu"), (3584, 18944, None), (201088, 2880, None)]
)
def test_each_tiling_equals_float32_at_full_width(name, shape):
    for tokens in (2, 5, 8):
        assert_equals_float32(name, torch.bfloat16, tokens, *shape, has_bias=True)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("case", [(9, 1030, 96, None, True), (40, 64, 4096, None, False), (13, 70, 32, "silu", True)])
def test_split_k_equals_float32(dtype, case):
    assert_equals_float32("split-K", dtype, *case)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "height", "depth"), [(4, 4608, 3584), (256, 3584, 18944)])
def test_every_candidate_is_proven_and_timed_in_a_graph(tokens, height, depth):
    with noting_gemms() as noted:
        linear(randn(tokens, depth, dtype=torch.bfloat16), randn(height, depth, dtype=torch.bfloat16))
    (case,) = noted.items()
    assert all(0 < seconds < torch.inf for seconds in time_candidates(*case, tokens, GraphTimer(DEVICE)))


def test_every_shape_has_a_choice_for_2_to_8_tokens_in_16_bits():
    with noting_gemms() as noted:
        for tokens, dtype in ((1, torch.half), (2, torch.half), (8, torch.half), (9, torch.half), (4, torch.float)):
            linear.on_gpu(randn(tokens, 16, dtype=dtype), randn(tokens, 16, dtype=dtype))
    assert [shape.n for shape in noted] == [2, 8]


def test_deep_shapes_have_one_for_up_to_256():
    cases = [(9, 1024, 4096), (256, 1025, 4096), (257, 1026, 4096), (9, 1027, 4104), (9, 2049, 4096), (9, 256, 4096)]
    with noting_gemms() as noted:
        for tokens, height, depth in cases:
            linear.on_gpu(randn(tokens, depth, dtype=torch.half), randn(height, depth, dtype=torch.half))
    assert [shape.n for shape, same in noted.items() if same.candidates is DEEP_CANDIDATES] == [1024, 1025]


class Kernels:
    """Candidates with made-up times, by the weight's height and the batch size."""

    def __init__(self, seconds, **faults):
        self._seconds, self._faults = seconds, faults
        self.candidates = {name: self._kernel(name) for name in "abc"}

    def _kernel(self, name):
        def gemm(x, weight, bias, activation):
            self.last, self._took = name, self._seconds(len(weight), len(x))["abc".index(name)]
            return self._faults.get(name, lambda y: y)(linear.reference(x, weight, bias, activation))

        gemm.name = name
        return gemm

    def time(self, work):
        work()
        return self._took

    def serving(self, tokens, height):
        chosen_linear(self.candidates, torch.randn(tokens, 16), torch.randn(height, 16), None, None)
        return self.last

    def note(self, *heights, tokens=2):
        faults, self._faults = self._faults, {}
        with noting_gemms() as noted:
            for height in heights:
                self.serving(tokens, height)
        self._faults = faults
        return noted


def test_the_fastest_kernel_serves_each_shape_and_size_but_not_by_a_hair():
    times = {(10, 4): (9, 5, 6), (10, 8): (9, 7, 6), (20, 4): (9, 8.9, 12), (20, 8): (9, 10, 11)}
    kernels = Kernels(lambda height, tokens: times.get((height, tokens), (0, 0, 0)))
    choose_gemms(kernels.note(10, 20, 10), torch.device("cpu"), [Group()], kernels.time)
    assert [kernels.serving(tokens, 10) for tokens in range(2, 9)] == [*"bbbcccc"]
    assert {kernels.serving(tokens, height) for tokens in (2, 8) for height in (20, 30)} == {"a"}


def test_large_batches_are_chosen_for_apart_from_small_ones():
    kernels = Kernels(lambda _, tokens: {32: (9, 5, 6), 128: (9, 7, 6)}.get(tokens, (1, 9, 9)))
    choose_gemms(kernels.note(10) | kernels.note(10, tokens=24), torch.device("cpu"), [], kernels.time)
    assert [kernels.serving(tokens, 10) for tokens in (8, 9, 32, 33, 65, 128, 129, 256)] == [*"abbaccaa"]


@pytest.mark.parametrize(
    "fault",
    [lambda y: y.index_fill(1, torch.tensor([7]), 0), lambda y: y * torch.nan, lambda y: y.view(7)],
    ids=["a lost row", "NaN", "an error"],
)
def test_a_faulty_kernel_is_logged_and_not_used(fault, caplog):
    kernels = Kernels(lambda *_: (9, 1, 5), b=fault)
    choose_gemms(kernels.note(100), torch.device("cpu"), [], kernels.time)
    assert kernels.serving(2, 100) == kernels.serving(8, 100) == "c" and 'The GEMM kernel "b"' in caplog.text


def test_ranks_choose_alike_for_the_shapes_that_they_share(tiny):
    config = resolve(Settings(model=str(tiny().path), tensor_parallel_size=3), "cpu")
    store = dist.HashStore()

    def choices(rank, heights, seconds):
        group = Groups.connect(config, ParallelRank.of(config, rank), store, "127.0.0.1").tp
        kernels = Kernels(lambda *_: seconds)
        chosen = tune_gemms(kernels.note(*heights), torch.device("cpu"), [group], kernels.time)
        return {(shape.n, gemm.name) for (shape, _), gemm in chosen.items()}

    with ThreadPoolExecutor(3) as pool:
        chosen = list(pool.map(choices, range(3), [(20, 10), (10,), ()], [(9, 5, 6), (9, 9, 6), ()]))
    assert chosen == [{(10, "c"), (20, "b")}, {(10, "c")}, set()]
