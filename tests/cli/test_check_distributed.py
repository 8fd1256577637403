"""`check --distributed` on config.json alone. Ranks are threads, except across hosts."""

import json
import os
import re
import shutil
import subprocess
import threading
import time
import traceback
from contextlib import suppress

import pytest

from dist_engine.attention import TorchBackend
from dist_engine.cli.main import run
from dist_engine.errors import Refusal
from dist_engine.executors.host_protocol import SECRET
from dist_engine.executors.inline import InlineExecutor
from dist_engine.parallel import groups
from dist_engine.replica import measure
from tests.support.checkpoints import FAMILIES
from tests.support.hosts import HEAD, WORKER, two_hosts
from tests.support.processes import COMMAND, free_port
from tests.support.simulated_graphs import simulate_graphs

pytestmark = pytest.mark.usefixtures("without_interpreter")
NODES = ["--nnodes", 2, "--master-addr", HEAD]


def is_rank(rank):
    return threading.current_thread().name == f"rank {rank}"


@pytest.fixture
def check(tiny, tmp_path, capsys):
    """Returns whether it passed, and the JSON or the text."""

    def run_check(*flags, family="llama", executor="inline", as_json=True):
        shutil.copy(tiny(family).path / "config.json", tmp_path)
        words = [tmp_path, "--distributed", "--device", "cpu", "--distributed-executor-backend", executor, *flags]
        capsys.readouterr()
        passed = False
        with suppress(Refusal):
            passed = run(["check", *map(str, words), *["--json"] * as_json]) == 0
        printed = capsys.readouterr().out
        return passed, json.loads(printed) if as_json else printed

    return run_check


@pytest.fixture
def plant(monkeypatch):
    """Puts `fault(call, *arguments)` in place of one of a communicator's calls, on one rank."""

    def put(rank, name, fault, connect=groups._connect):
        class Planted:
            def __init__(self, *arguments):
                self._communicator = connect(*arguments)

            def __getattr__(self, wanted):
                call = getattr(self._communicator, wanted)
                return (lambda *arguments: fault(call, *arguments)) if wanted == name and is_rank(rank) else call

        monkeypatch.setattr(groups, "_connect", Planted)

    return put


def test_every_rank_group_and_link_of_a_layout_is_reported(check):
    passed, report = check("-tp", 4, "-dcp", 2, "-pp", 2, "--max-model-len", 24)
    assert (passed, report["ok"], report["backend"]) == (True, True, "TORCH")
    assert [(rank["rank"], rank["device"], rank["host"]) for rank in report["ranks"]] == [
        (rank, "cpu", os.uname().nodename) for rank in range(8)
    ]
    timed = {(each["group"], *each["ranks"]) for each in report["collectives"]}
    assert timed == {("TP", 0, 1, 2, 3), ("TP", 4, 5, 6, 7), *(("DCP", n, n + 1) for n in (0, 2, 4, 6))}
    assert [each["ranks"] for each in report["links"] if each["group"] == "pipeline"] == [[n, n + 4] for n in range(4)]
    assert all(
        each["latency_seconds"] > 0 < each["bytes_per_second"] for each in report["collectives"] + report["links"]
    )
    (replica,) = report["model"]["replicas"]
    assert 0 < replica["prefill_gap"] < 1e-5 > replica["decode_gap"] > 0


def test_the_tables_name_each_rank_and_collective(check):
    passed, text = check("-dp", 2, "-ep", "--max-model-len", 40, family="deepseek_v3", as_json=False)
    rows = [line.split() for line in text.splitlines()]
    assert passed and ["1", os.uname().nodename, "127.0.0.1", "cpu"] in [row[:4] for row in rows]
    assert ["DP", "0,", "1", "reduce-scatter", "memory"] in [row[:5] for row in rows]
    assert "Replica 1 ran 2 layers eagerly" in text and "The layout passed" in text


@pytest.mark.parametrize("family", FAMILIES if "FULL_SWEEP" in os.environ else ["gemma4_text", "glm_moe_dsa"])
def test_a_family_passes_in_bfloat16_in_stages_and_in_graphs(check, monkeypatch, family):
    simulate_graphs(monkeypatch)
    passed, report = check("-tp", 2, "-dcp", 2, "-pp", 2, "--dtype", "bfloat16", family=family)
    assert (passed, report["refusal"]) == (True, None) and report["model"]["graphs"]


def test_flags_that_the_few_layers_leave_out_are_still_accepted(check):
    drafts = ["--spec-method", "ngram", "--spec-tokens", 3]
    passed, report = check("-pp", 3, "-q", "fp8", *drafts, "--max-model-len", 40, family="qwen3_next")
    assert (passed, report["refusal"]) == (True, None) and any("FP8" in note for note in report["notes"])


def test_a_first_layer_that_routes_by_token_id_is_copied_to_fill_the_stages(check):
    layers = {"num_hidden_layers": 5, "layer_types": ["sliding_attention"] * 5, "mlp_layer_types": None}
    overrides = json.dumps(layers | {"num_hash_layers": 1})
    passed, report = check("-pp", 3, "--hf-overrides", overrides, family="deepseek_v4")
    assert (passed, report["refusal"]) == (True, None)


def test_a_collective_that_is_wrong_only_for_large_calls_is_refused_by_name(check, plant):
    def loses_a_value(call, x):
        call(x)
        x.view(-1)[1000:1001] = 0

    plant(2, "all_reduce", loses_a_value)
    passed, report = check("-tp", 3)
    assert not passed and len(report["ranks"]) == 3
    assert "In the TP group of ranks 0 to 2, the all-reduce of " in report["refusal"]
    assert "gave wrong results on rank 2.\n\n  Check the link" in report["refusal"]


def test_a_link_that_changes_only_long_messages_is_refused_by_name(check, plant):
    def flips_a_value(call, out, x, *rest):
        call(out, x, *rest)
        out.view(-1)[100_000:100_001] *= -1

    plant(2, "all_to_all", flips_a_value)
    passed, report = check("-tp", 3)
    assert not passed and "rank 2 received other values than rank 1 sent" in report["refusal"]


def test_a_link_between_stages_that_changes_values_is_refused_by_name(check, plant):
    plant(1, "send", lambda call, x, to: call(x.flip(0), to))
    passed, report = check("-pp", 2)
    assert not passed and "rank 0 received other values than rank 1 sent" in report["refusal"]


class WrongOnRank1(TorchBackend):
    def attend(self, q, cache, plan, *, return_lse=False):
        out, lse = super().attend(q, cache, plan, return_lse=return_lse)
        return out + is_rank(1), lse


def test_a_rank_with_a_faulty_backend_is_refused_by_name(check):
    passed, report = check("-tp", 2, "--attention-backend", f"{__name__}:WrongOnRank1")
    assert not passed and "WrongOnRank1 cannot run" in report["refusal"] and "(only on rank 1)" in report["refusal"]


class WrongInDecodeSteps(TorchBackend):
    """It passes the checker, which runs in no step loop."""

    def attend(self, q, cache, plan, *, return_lse=False):
        out, lse = super().attend(q, cache, plan, return_lse=return_lse)
        serving = any(frame.f_globals["__name__"].endswith("replica.loop") for frame, _ in traceback.walk_stack(None))
        return out * (0 if serving and is_rank(3) and len(q) == plan.batch.num_requests else 1), lse


def test_a_replica_whose_decodes_differ_from_one_ranks_is_refused_by_name_in_bfloat16(check):
    passed, report = check(
        "-tp", 2, "-dp", 2, "--dtype", "bfloat16", "--attention-backend", f"{__name__}:WrongInDecodeSteps"
    )
    assert not passed and report["refusal"].startswith("Replica 1 (ranks 2 to 3) differs from one rank's result by ")
    assert "in decode" in report["refusal"] and "in prefill" not in report["refusal"]


def test_a_slow_rank_and_its_slow_links_are_named_and_refuse_nothing(check, plant, monkeypatch):
    def slowly(call, out, x, *rest):
        time.sleep(0.25 * (x.nbytes >= 1 << 20))
        return call(out, x, *rest)

    timed = measure.measure_gemm
    monkeypatch.setattr("dist_engine.replica.check.measure_gemm", lambda *given: timed(*given) / (1 + 99 * is_rank(2)))
    plant(2, "all_to_all", slowly)
    passed, report = check("-tp", 3, "--max-model-len", 8)
    warnings = re.sub(r" \(cpu on .*?\)", "", "\n".join(report["warnings"]))
    assert passed and "GEMMs on rank 2 are " in warnings
    assert re.findall(r"between rank (\d) and rank (\d)", warnings) == [("1", "2"), ("0", "2")]


def test_a_silent_group_is_named_at_the_deadline(check, plant, monkeypatch):
    released = threading.Event()
    plant(3, "all_gather", lambda call, *arguments: released.wait(300) and call(*arguments))
    stop = InlineExecutor.stop
    monkeypatch.setattr(InlineExecutor, "stop", lambda *arguments: (released.set(), stop(*arguments)))
    passed, report = check("-tp", 2, "-dp", 2, "--startup-timeout", 5)
    waited_for = report["refusal"].partition("no progress within --startup-timeout 5 seconds, waiting for ")[2]
    assert not passed and "rank 3 (testing collectives in the TP group of ranks 2 and 3)" in waited_for
    assert "rank 0" not in waited_for and "NCCL_DEBUG=INFO" in waited_for


def test_a_host_that_never_joins_is_refused_by_name_at_the_deadline(check, monkeypatch):
    monkeypatch.setenv(SECRET, "a test's own secret")
    passed, report = check("-pp", 2, "--nnodes", 2, "--master-port", free_port(), "--startup-timeout", 1, executor="mp")
    assert not passed and "No host joined for --node-rank 1 within --startup-timeout 1 seconds" in report["refusal"]


@pytest.mark.slow
@pytest.mark.parametrize("blocked", [False, True], ids=["open", "one way blocked"])
def test_stages_on_two_hosts_pass_unless_one_cannot_reach_the_other(check, tiny, monkeypatch, blocked):
    monkeypatch.setenv(SECRET, "a test's own secret")
    flags = ["-pp", 2, *NODES]
    with two_hosts() as hosts:
        # The head can then answer, since its replies have their source already, but it can open no connection.
        for rule in [f"from {HEAD} lookup main pref 1", f"to {WORKER} prohibit pref 2"] * blocked:
            subprocess.run(["ip", "rule", "add", *rule.split()], check=True)
        own = ["--distributed", "--device", "cpu", "--headless", "--node-rank", 1]
        worker = hosts.start(WORKER, *COMMAND, "check", tiny().path, *own, *flags)
        passed, report = check(*flags, executor="mp")
        assert worker.wait(20) == 0, worker.log.read_text()
    assert [rank["address"] for rank in report["ranks"]] == [HEAD, WORKER]
    if blocked:
        assert not passed
        assert re.search(rf"rank 0 \(.*{HEAD}\) cannot connect to rank 1 \(.*{WORKER}\)", report["refusal"])
    else:
        assert (passed, report["links"][0]["ranks"]) == (True, [0, 1])
