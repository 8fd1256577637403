"""Prints how many kernel variants a Hopper GPU's warm-up launches, and then each that only a later step does.

    python -m tests.support.late_kernels deepseek-v3-rank

The worker runs a benchmark's shape on meta tensors, so it needs no GPU. Nothing is compiled or sampled.
"""

import random
import sys
import tempfile
from contextlib import contextmanager
from unittest import mock

import torch
import transformers
from triton.runtime import JITFunction

from benchmarks.comparison.shapes import ROWS
from benchmarks.comparison.weights import build_config, quantize
from dist_engine.attention.backends.triton_backend import TritonBackend
from dist_engine.config.engine import resolve
from dist_engine.config.settings import Settings
from dist_engine.kernels.registry import Kernel
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank
from dist_engine.worker.cuda_graphs import PiecewiseGraphs, _Pieces
from dist_engine.worker.worker import Worker
from tests.support.offline_build import properties_of

CONTEXT = 32768


def specialization(parameter, value):
    """What of an argument Triton compiles into the kernel. Launch options have no parameter."""
    if parameter is None or parameter.is_constexpr:
        return str(value)
    if isinstance(value, torch.Tensor):
        is_aligned = value.storage_offset() * value.itemsize % 16 == 0
        return value.dtype, is_aligned and not parameter.do_not_specialize_on_alignment
    if isinstance(value, int) and not parameter.do_not_specialize:
        return value == 1, value % 16 == 0
    if hasattr(value, "block_shape"):
        return value.base.dtype, tuple(value.block_shape)
    return type(value).__name__


def build_worker(shape, folder):
    config = build_config(shape)
    if shape.model_type == "deepseek_v4":  # whose config alone says what is in which format
        config.quantization_config = shape.quantization
    elif shape.quantization:
        with torch.device("meta"):
            weights = getattr(transformers, shape.architecture)._from_config(config).state_dict()
        first_experts = {name: tensor[:1] for name, tensor in weights.items() if ".experts." in name}  # to save time
        config.quantization_config = quantize(weights | first_experts, shape)
    config.save_pretrained(folder)
    settings = Settings(model=folder, max_model_len=CONTEXT, load_format="dummy")
    device = mock.Mock(is_gpu=True, torch=torch.device("meta"), end_profile=lambda: (0, 0), time=lambda work: 1.0)
    worker = Worker(resolve(settings, "cuda").for_offline(), ParallelRank(0), Groups(), device, TritonBackend())
    worker.runner.allocate_cache(0)
    return worker


def steps():
    """Each step's tokens of each request, and the tokens that each has cached."""
    for decodes in (1, 2, 3, 4, 5, 8, 9, 16, 24, 33, 64, 129, 256):
        yield [1] * decodes, [30000] * decodes
    yield [8192], [16384]
    yield [5424, 2768], [24576, 0]
    yield [500] * 16, [14000] * 16
    rng = random.Random(0)
    for _ in range(40):
        decodes = rng.choice([0, 1, 3, 30, 200])
        chunks = [int(2 ** rng.uniform(1, 10.5)) for _ in range(rng.choice([1, 1, 2, 5]))]
        starts = [rng.randrange(100, 30000) for _ in range(decodes)]
        yield [1] * decodes + chunks, starts + [rng.choice([0, 500, 14000, 29000]) for _ in chunks]


def replay_piecewise(worker):
    """Attention and the delta net run between the graphs, on buffers that no eager step uses."""
    runner, step = worker.runner, worker.warm_up.steps.step([1, 40])
    graphs = PiecewiseGraphs(runner.model, runner.target.builder, torch.device("meta"), 64)
    graphs._pool = mock.Mock()
    pieces = graphs._pieces[64] = graphs._capturing = _Pieces()
    pieces.hidden = runner.model.forward(graphs._batch(step, 64))
    pieces.graphs = [mock.Mock()] * (len(pieces.breaks) + 1)
    graphs.replay(step, 64)


def scaled_mm(x, weight, *scales, output_dtype):
    return x.new_empty(len(x), weight.shape[1], dtype=output_dtype)


@contextmanager
def as_on_hopper():
    """Meta tensors then take a Hopper GPU's kernels. Yields the set of the variants that are launched."""
    variants = set()

    def note(kernel, *arguments, grid, warmup, **options):
        parameters = {parameter.name: parameter for parameter in kernel.params}
        values = dict(zip(parameters, arguments, strict=False)) | options
        fixed = [(name, specialization(parameters.get(name), value)) for name, value in values.items()]
        variants.add((kernel.fn.__name__, *fixed))

    with (
        mock.patch.object(JITFunction, "run", note),
        mock.patch.object(torch.cuda, "get_device_properties", lambda device=None: properties_of("sm90")),
        mock.patch.object(torch.cuda, "get_device_capability", lambda device=None: (9, 0)),
        mock.patch.object(torch.version, "cuda", "13.0"),
        mock.patch.object(torch.nn.functional, "scaled_mm", scaled_mm),
        mock.patch.object(Kernel, "on_cpu", property(lambda kernel: kernel.on_gpu)),
        mock.patch.multiple(Worker, _prove_calls=mock.DEFAULT, _choose_kernels=mock.DEFAULT),
    ):
        yield variants


@torch.inference_mode()
def main(row):
    with tempfile.TemporaryDirectory() as folder, as_on_hopper() as variants:
        worker = build_worker(ROWS[row].shape, folder)
        worker.runner.sample = mock.Mock()
        worker.profile()
        warmed_up = set(variants)
        for counts, starts in steps():
            worker.runner.forward(worker.warm_up.steps.step(counts, starts=starts), alone=True)
        replay_piecewise(worker)
    print(len(warmed_up))
    for variant in variants - warmed_up:
        print(variant)


if __name__ == "__main__":
    main(sys.argv[1])
