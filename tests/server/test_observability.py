"""Traces, as a collector on loopback receives them, and the log as JSON."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tests.support.api_processes import call, connect_to, ready_api_pids
from tests.support.checkpoints import OVERFLOWING, overflowing
from tests.support.processes import environment, free_port, pids_of, run_command, wait_until
from tests.support.servers import Server

COMPLETE = "/v1/completions"
TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
JSON_LOG = ("--logging-config.formatter", "json")
NO_PROXY = {"no_proxy": "127.0.0.1"}


def values_of(attributes):
    return {item.key: getattr(item.value, item.value.WhichOneof("value")) for item in attributes}


class Collector(service.TraceServiceServicer):
    def __init__(self):
        self.spans = {}  # by the request's id
        self.services = set()

    def Export(self, request, context=None):
        for resource in request.resource_spans:
            self.services.add(values_of(resource.resource.attributes)["service.name"])
            for span in (span for scope in resource.scope_spans for span in scope.spans):
                self.spans[values_of(span.attributes)["gen_ai.request.id"]] = span
        return messages.ExportTraceServiceResponse()

    def span(self, request_id):
        return wait_until(lambda: self.spans.get(request_id))


@pytest.fixture(scope="module")
def collector():
    collector = Collector()
    listener = grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(collector, listener)
    collector.port = listener.add_insecure_port("127.0.0.1:0")
    listener.start()
    yield collector
    listener.stop(0).wait()


@pytest.fixture(scope="module")
def server(tiny, collector, tmp_path_factory):
    model = overflowing(tiny(), tmp_path_factory.mktemp("overflowing"), value=float("inf"))
    flags = ("--otlp-traces-endpoint", f"grpc://127.0.0.1:{collector.port}", *JSON_LOG, "--enable-log-requests")
    flags += ("--enable-server-load-tracking", "--stall-timeout", 600)
    with Server(model, *flags, env=NO_PROXY | {"OTEL_BSP_SCHEDULE_DELAY": "20"}) as running:
        yield running


def body_with(request_id, **fields):
    return {
        "prompt": [1, 2, 3],
        "request_id": request_id,
        "ignore_eos": True,
        "logit_bias": {OVERFLOWING: -100},
    } | fields


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_has_a_span_with_vllms_attributes_under_its_traceparent(server, collector, stream):
    body = body_with(f"traced-{stream}", n=2, max_tokens=9, temperature=0.5, top_p=0.75, stream=stream)
    headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "vendor=1"}
    assert server.call(COMPLETE, body, headers)[0] == 200
    span = collector.span(f"cmpl-traced-{stream}")
    assert (span.name, span.kind, span.status.code) == ("llm_request", Span.SPAN_KIND_SERVER, Status.STATUS_CODE_UNSET)
    assert (span.trace_id.hex(), span.parent_span_id.hex(), span.trace_state) == (TRACE, PARENT, "vendor=1")
    assert collector.services == {"dist-engine"}

    values = values_of(span.attributes)
    names = ["e2e", "time_to_first_token", "time_in_queue"]
    names += ["time_in_model_prefill", "time_in_model_decode", "time_in_model_inference"]
    whole, first_token, queue, prefill, decode, inference = (values.pop(f"gen_ai.latency.{name}") for name in names)
    assert min(queue, prefill, decode) > 0 and inference == prefill + decode
    assert queue + prefill < first_token < first_token + decode < whole
    assert whole <= (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9 + 1
    assert values == {
        "gen_ai.request.id": f"cmpl-traced-{stream}",
        "gen_ai.request.n": 2,
        "gen_ai.request.max_tokens": 9,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.top_p": 0.75,
        "gen_ai.usage.prompt_tokens": 3,
        "gen_ai.usage.completion_tokens": 18,
    }


def test_a_bad_traceparent_starts_a_new_trace_and_an_unsampled_one_gives_no_span(server, collector):
    assert server.call(COMPLETE, body_with("unsampled"), {"traceparent": f"00-{TRACE}-{PARENT}-00"})[0] == 200
    assert server.call(COMPLETE, body_with("bad"), {"traceparent": "private" * 100})[0] == 200
    assert server.call(COMPLETE, body_with("odd"), {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "private"})
    assert not collector.span("cmpl-bad").parent_span_id
    assert collector.span("cmpl-odd").trace_id.hex() == TRACE
    assert "cmpl-unsampled" not in collector.spans and "private" not in server.log


def test_the_span_of_a_failed_or_abandoned_request_has_its_status(server, collector):
    status, _ = server.call(COMPLETE, body_with("failed", prompt=[1, OVERFLOWING]))
    failed = collector.span("cmpl-failed")
    assert status == 400 and values_of(failed.attributes)["error.type"] == "400"

    (rank,) = pids_of(server.status())
    os.kill(rank, signal.SIGSTOP)
    with closing(server.open(COMPLETE, body_with("abandoned"))):
        wait_until(lambda: server.metric("vllm:num_requests_waiting"))
        assert server.call("/load") == (200, {"server_load": 1})
    abandoned = collector.span("cmpl-abandoned")
    os.kill(rank, signal.SIGCONT)
    assert values_of(abandoned.attributes)["error.type"] == "499"
    assert abandoned.status.code == Status.STATUS_CODE_UNSET
    wait_until(lambda: server.call("/load")[1] == {"server_load": 0})
    assert server.metric("http_requests_total", code="499") == server.metric("http_requests_total", code="400") == 1


def test_every_line_of_the_log_is_json_whatever_a_client_sends(server):
    assert server.call(COMPLETE, body_with('"\n\x1b\u2028', prompt='a"}\n{'))[0] == 200
    server.await_log(r'a\\"}')
    records = [json.loads(line) for line in server.log.splitlines()]
    assert all(record.keys() == {"asctime", "levelname", "name", "process", "message"} for record in records)
    assert {"dist_engine", "uvicorn.error", "uvicorn.access"} <= {record["name"] for record in records}
    assert "--enable-server-load-tracking changes nothing" in records[0]["message"]


@pytest.mark.slow
def test_each_api_process_logs_json_and_sends_its_last_spans_over_http_as_it_ends(tiny):
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            data = self.rfile.read(int(self.headers["Content-Length"]))
            collector.Export(messages.ExportTraceServiceRequest.FromString(data))
            self.send_response(200)
            self.end_headers()

    env = NO_PROXY | {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf", "OTEL_SERVICE_NAME": "mine"}
    env |= {"OTEL_BSP_SCHEDULE_DELAY": "3600000"}
    with HTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        flags = ("-asc", 2, "--otlp-traces-endpoint", f"http://127.0.0.1:{listener.server_port}/v1/traces", *JSON_LOG)
        with Server(tiny(), *flags, env=env) as server:
            pids = wait_until(lambda: len(pids := ready_api_pids(server)) == 2 and pids)
            for pid in pids:
                with closing(connect_to(server, pid)) as connection:
                    assert call(connection, COMPLETE, body_with(str(pid)))[0] == 200
            os.kill(pids_of(server.status())[0], signal.SIGSTOP)
            with closing(server.open(COMPLETE, body_with("cut"))) as cut:
                wait_until(lambda: server.metric("vllm:num_requests_waiting"))
                server.process.send_signal(signal.SIGINT)
                assert cut.getresponse().status == 503
            assert server.process.wait(30) == 0
            records = [json.loads(line) for line in server.log.splitlines()]
        listener.shutdown()
    assert collector.spans.pop("cmpl-cut").status.code == Status.STATUS_CODE_ERROR
    assert collector.spans.keys() == {f"cmpl-{pid}" for pid in pids} and collector.services == {"mine"}
    assert {record["process"] for record in records if COMPLETE in record["message"]} == set(pids)


@pytest.mark.slow
def test_a_collector_that_is_down_holds_up_neither_requests_nor_the_end(tiny):
    env = NO_PROXY | {"OTEL_EXPORTER_OTLP_TRACES_TIMEOUT": "3600", "OTEL_BSP_SCHEDULE_DELAY": "20"}
    with Server(tiny(), "--otlp-traces-endpoint", f"127.0.0.1:{free_port()}", env=env) as server:
        assert all(server.call(COMPLETE, body_with(str(n)))[0] == 200 for n in range(5))
        server.process.terminate()
        assert server.process.wait(25) == 0


def test_traces_that_cannot_be_sent_are_refused_before_any_rank_starts(tiny):
    words = ["serve", str(tiny().path), "--port", "0", "--otlp-traces-endpoint", "127.0.0.1:1", *JSON_LOG]
    done = run_command(*words, env={"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/json"})
    assert done.returncode == 2 and "grpc or http/protobuf" in json.loads(done.stderr)["message"]

    program = "import sys; sys.modules['opentelemetry.exporter'] = None; from dist_engine.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", program, *words], capture_output=True, text=True, env=environment())
    assert done.returncode == 2 and "dist-engine[otel]" in json.loads(done.stderr)["message"]
