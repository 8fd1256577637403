import os
import signal

from prometheus_client.parser import text_string_to_metric_families

from dist_engine.server.activity import Activity
from dist_engine.server.metrics import Metrics
from tests.support.drafters import always_drafting
from tests.support.engines import generate, start
from tests.support.processes import pids_of, wait_until


def draft_counters(llm):
    families = text_string_to_metric_families(Metrics(llm._engine, "m").text().decode())
    samples = (each for family in families for each in family.samples if "spec_decode" in each.name)
    return {(each.name, *filter(None, [each.labels.get("position")])): each.value for each in samples}


def test_drafts_are_counted_under_vllms_names_and_across_a_restart(tiny):
    """A model that drafts for itself is always right, so 13 tokens are the prompt's one and three drafts' four each."""
    config = {"model": tiny().path} | always_drafting(3)
    with start(tiny(), speculative_config=config, distributed_executor_backend="mp") as llm:
        activity = Activity(llm._engine)
        generate(llm, [[1, 2, 3]], max_tokens=13)
        assert activity.line().endswith("mean acceptance length 4.00 with drafts of 3.0 tokens")
        os.kill(pids_of(llm.status())[0], signal.SIGKILL)
        wait_until(lambda: llm.status()["replicas"][0]["restarts"])
        generate(llm, [[4, 5]], max_tokens=1)
        assert activity.line().endswith("no drafts")
        generate(llm, [[4, 5]], max_tokens=7)  # whose second draft has room for one token
        assert draft_counters(llm) == {
            ("vllm:spec_decode_num_drafts_total",): 5,
            ("vllm:spec_decode_num_draft_tokens_total",): 13,
            ("vllm:spec_decode_num_accepted_tokens_total",): 13,
            ("vllm:spec_decode_num_accepted_tokens_per_pos_total", "0"): 5,
            ("vllm:spec_decode_num_accepted_tokens_per_pos_total", "1"): 4,
            ("vllm:spec_decode_num_accepted_tokens_per_pos_total", "2"): 4,
        }


def test_an_engine_with_no_drafter_has_no_such_counters(tiny):
    with start(tiny()) as llm:
        activity = Activity(llm._engine)
        generate(llm, [[1, 2, 3]])
        assert not draft_counters(llm) and "draft" not in activity.line()
