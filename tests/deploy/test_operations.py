"""What operators rely on: the image's commands, the metrics, the dashboard and the access log."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import ROOT, wait_until
from tests.support.servers import Server

DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    """Started as `vllm serve`, through the link that the Dockerfile makes."""
    folder = tmp_path_factory.mktemp("bin")
    (folder / "dist-engine").symlink_to(Path(sys.executable).with_name("dist-engine"))
    link = re.search(r"^RUN (ln .*)", DOCKERFILE, re.MULTILINE)[1]
    subprocess.run(link.replace("/usr/local/bin", str(folder)).split(), check=True)
    flags = ("--max-num-seqs", 1, "--disable-access-log-for-endpoints", "/version,/status")
    flags += ("--kv-offloading-size", 0.01)
    with Server(tiny(), *flags, command=(folder / "vllm", "serve")) as running:
        yield running


def test_the_image_finds_gkes_driver_and_has_infinibands_libraries():
    assert re.search(r"^ENV .*LD_LIBRARY_PATH=/usr/local/nvidia/lib64", DOCKERFILE, re.MULTILINE)
    assert {"libibverbs1", "ibverbs-providers"} <= set(re.search(r"apt-get install (.*)", DOCKERFILE)[1].split())


def test_the_dashboard_queries_only_metrics_and_labels_that_are_exported(server):
    wait_until(lambda: "store_used_bytes{" in server.call("/metrics")[1])
    families = text_string_to_metric_families(server.call("/metrics")[1])
    exported = {sample.name: {*sample.labels, "instance"} for family in families for sample in family.samples}
    panels = json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]
    queried = set()
    for query in (target["expr"] for panel in panels for target in panel["targets"]):
        names = re.findall(r"([\w:]+)\{", query)
        labels = re.findall(r"(\w+)=~", query) + re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        assert names and all(set(labels) <= exported[name] for name in names), query
        queried.update(names)
    assert {
        "dist_engine:replica_down",
        "dist_engine:request_failovers_total",
        "dist_engine:store_used_bytes",
    } <= queried


def test_a_requests_time_is_split_into_queue_prefill_and_decode_and_its_tokens_are_counted(server):
    def read(suffix):
        names = ["prompt_tokens", "generation_tokens", "max_num_generation_tokens"]
        names += ["queue_time_seconds", "prefill_time_seconds", "decode_time_seconds"]
        names = [*(f"request_{name}" for name in names), "time_to_first_token_seconds", "e2e_request_latency_seconds"]
        return [server.metric(f"vllm:{name}_{suffix}") for name in names]

    server.complete([1, 2, 3, 4, 5], 40, n=2, temperature=1)  # one at a time, so the second waits for the first
    prompt, generated, longest, queue, prefill, decode, first_token, whole = read("sum")
    assert read("count") == [2, 2, 1, 2, 2, 2, 2, 2]
    assert (prompt, generated, longest) == (10, 80, 40)
    assert min(queue, prefill, decode) > 0 and queue + prefill == pytest.approx(first_token)
    assert first_token < first_token + decode <= whole
    assert server.metric("vllm:request_generation_tokens_bucket", le="20.0") == 0
    assert server.metric("vllm:request_generation_tokens_bucket", le="50.0") == 2


def test_the_named_endpoints_are_left_out_of_the_access_log(server):
    for path in ("/version", "/status?full=1", "/health", "/v1/models"):
        assert server.call(path)[0] == 200
    wait_until(lambda: "GET /v1/models" in server.log)
    assert not re.search("GET /(version|status|health)", server.log)
