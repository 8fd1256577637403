"""Each engine has its own kernels."""

import re
from pathlib import Path

import torch

import dist_engine
from dist_engine.kernels import registry
from dist_engine.kernels.choices import SMALL_BATCHES, GemmShape, chosen_linear
from dist_engine.worker.worker import Worker
from tests.support.engines import assert_equal_to_reference, generate, start


def test_a_deterministic_and_a_plain_engine_share_a_process(tiny, monkeypatch):
    ran = set()
    for name in ("gated_delta_net", "recurrent_delta_net"):
        kernel = getattr(registry, name)
        noting = lambda *given, name=name, kernel=kernel: ran.add(name) or kernel.reference(*given)  # noqa: E731
        monkeypatch.setattr(kernel, "on_cpu", noting)
    model = tiny("qwen3_5")
    with start(model, deterministic=True) as deterministic, start(model) as plain:
        for llm, wanted in [(plain, "gated_delta_net"), (deterministic, "recurrent_delta_net")] * 2:
            ran.clear()
            assert_equal_to_reference(model, generate(llm, model.prompts(9)))
            assert ran == {wanted}


def test_a_gemm_that_one_engine_chose_does_not_serve_another(tiny, monkeypatch):
    ran = []
    model = tiny()
    hidden = model.model.config.hidden_size

    def gemm(name):
        return lambda *given: ran.append(name) or registry.linear.reference(*given)

    def choose_for_the_head(worker):
        head = worker.runner.model.lm_head.linear.weight
        shape = GemmShape(len(head), hidden, False, None, torch.float32, SMALL_BATCHES)
        worker.runner.model.context.kernels.choices.gemms[shape, SMALL_BATCHES[0]] = gemm("chosen")

    def linear(x, weight, bias=None, activation=None):
        return chosen_linear({"first": gemm("first")}, x, weight, bias, activation)

    monkeypatch.setattr(registry.linear, "on_cpu", linear)
    with start(model) as untuned:
        monkeypatch.setattr(Worker, "profile", choose_for_the_head)
        with start(model) as tuned:
            for llm, takes_the_choice in ((tuned, True), (untuned, False)):
                ran.clear()
                assert_equal_to_reference(model, generate(llm, model.prompts(3)))
                assert ("chosen" in ran) == takes_the_choice and "first" in ran


def test_only_the_table_asks_whether_a_model_is_deterministic():
    package = Path(dist_engine.__file__).parent
    files = [*package.glob("layers/**/*.py"), *package.glob("models/**/*.py")]
    asking = [file.name for file in files if re.search(r"[._]deterministic\b", file.read_text())]
    assert asking == ["kernel_table.py"]
