"""A costly request delays only itself. The ranks are threads here, so a test can hold up or count their work."""

import asyncio
import enum
import os
from types import SimpleNamespace

import msgspec
import psutil
import pytest

from dist_engine import AsyncLLM, SamplingParams, StructuredOutputsParams, process_pool
from dist_engine.chat.grammars import strings
from dist_engine.coordinator import dispatcher
from dist_engine.coordinator.fleet import Fleet
from dist_engine.protocol import Submit, TokenLogprobs
from dist_engine.structured import grammar_writer, manager, mask_client
from tests.support.engines import logprob_gaps, start, tokens_of
from tests.support.processes import is_running, wait_until

# llguidance needs many minutes for this one.
ENDLESS = StructuredOutputsParams(json={"type": "number", "multipleOf": 10000019})
LETTERS = StructuredOutputsParams(regex="[a-z]{12}")
PLAIN = SamplingParams(max_tokens=30, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny):
    with AsyncLLM(tiny().path, device="cpu", dtype="float32", distributed_executor_backend="inline") as running:
        yield running


async def finish(llm, params, prompt="a", request_id=None):
    results = [result async for result in llm.generate(prompt, params, request_id)]
    return results[-1] if results else None


def compilers():
    running = psutil.process_iter(["ppid", "cmdline"])
    return [x for x in running if x.info["ppid"] == os.getpid() and process_pool.__name__ in (x.info["cmdline"] or ())]


def test_the_choices_of_a_request_share_one_compilation(llm, monkeypatch):
    jobs, compute = [], mask_client.MaskClient.compute
    monkeypatch.setattr(mask_client.MaskClient, "compute", lambda client, new: jobs.extend(new) or compute(client, new))
    result = asyncio.run(finish(llm, SamplingParams(n=32, seed=0, structured_outputs=LETTERS)))
    assert len({job.grammar.id for job in jobs if job.grammar}) == 1
    assert len({choice.text for choice in result.outputs if choice.text.isalpha() and len(choice.text) == 12}) == 32


def test_no_grammar_waits_for_a_costly_one_and_an_abort_ends_its_compiler(llm):
    def busy():
        return [process for process in compilers() if process.cpu_times().user > 1]

    async def use():
        costly = asyncio.create_task(finish(llm, SamplingParams(n=128, structured_outputs=ENDLESS), request_id="x"))
        await asyncio.to_thread(wait_until, busy)
        (process,) = busy()
        cheap = await finish(llm, SamplingParams(structured_outputs=LETTERS))
        assert len(cheap.outputs[0].text) == 12 and not costly.done()
        await llm.abort("x")
        assert await costly is None
        return process

    process, used = asyncio.run(use()), []
    with pytest.raises(psutil.NoSuchProcess):
        wait_until(lambda: used.append(process.cpu_times().user))
    assert max(used, default=0) < manager.MAX_COMPILE_SECONDS - 2


def test_a_grammar_that_takes_too_long_to_compile_fails_alone(llm, monkeypatch):
    monkeypatch.setattr(manager, "MAX_COMPILE_SECONDS", 0.3)
    result = asyncio.run(finish(llm, SamplingParams(n=3, structured_outputs=ENDLESS)))
    assert [choice.finish_reason for choice in result.outputs] == ["error"] * 3
    assert "more than 0.3 seconds" in result.outputs[2].stop_reason
    assert asyncio.run(finish(llm, SamplingParams(structured_outputs=LETTERS))).outputs[0].finish_reason == "stop"


@pytest.mark.parametrize(
    "fields",
    [
        {"json": {"patternProperties": {f"^x{n}y": {"type": "string"} for n in range(5000)}}},
        {"grammar": "root ::= r0\n" + "".join(f'r{n} ::= "a" r{n + 1}\n' for n in range(15_000)) + 'r15000 ::= "b"'},
    ],
    ids=["schema", "GBNF"],
)
def test_a_grammar_that_takes_minutes_even_to_check_is_refused(llm, monkeypatch, fields):
    monkeypatch.setattr(grammar_writer, "MAX_CHECK_SECONDS", 0.3)
    with pytest.raises(ValueError, match="more than 0.3 seconds"):
        asyncio.run(finish(llm, SamplingParams(structured_outputs=StructuredOutputsParams(**fields))))


def test_a_prompt_that_is_too_long_is_refused_before_its_grammar_is_checked(llm):
    with pytest.raises(ValueError, match="maximum context length"):
        asyncio.run(finish(llm, SamplingParams(structured_outputs=StructuredOutputsParams(regex="(")), [5] * 600))


def test_a_tools_pattern_is_probed_without_folding_its_case(monkeypatch):
    probes = []
    monkeypatch.setattr(strings, "LLMatcher", SimpleNamespace(validate_grammar=probes.append))
    assert "(?i)a(?si:b)" in strings.pattern_terminal("(?i)a(?si:b)") and "i" not in probes[0]


def test_a_schema_that_overflows_llguidances_stack_is_refused(llm):
    wide = StructuredOutputsParams(json={"properties": {f"p{n}": {} for n in range(30_000)}})
    with pytest.raises(ValueError, match="too large"):
        asyncio.run(finish(llm, SamplingParams(structured_outputs=wide)))
    assert asyncio.run(finish(llm, SamplingParams(structured_outputs=LETTERS))).outputs[0].finish_reason == "stop"


def test_a_compiler_that_was_killed_while_idle_costs_no_request(llm):
    asyncio.run(finish(llm, SamplingParams(structured_outputs=LETTERS)))
    idle = compilers()
    for process in idle:
        process.kill()
    wait_until(lambda: not any(is_running(process.pid) for process in idle))
    assert idle and len(asyncio.run(finish(llm, SamplingParams(structured_outputs=LETTERS))).outputs[0].text) == 12


def test_a_callers_own_types_cross_to_the_compiler(llm):
    side = enum.StrEnum("Side", ["left"])
    result = asyncio.run(finish(llm, SamplingParams(structured_outputs=StructuredOutputsParams(choice=list(side)))))
    assert result.outputs[0].text == "left"
    for wrong in (StructuredOutputsParams(json=side), StructuredOutputsParams(regex="\ud800")):
        with pytest.raises(ValueError, match="only what JSON can"):
            asyncio.run(finish(llm, SamplingParams(structured_outputs=wrong)))


@pytest.mark.parametrize(
    "layout",
    [{"tp": 2, "num_gpu_blocks_override": 4, "max_model_len": 64}, {"dp": 2, "ep": True}],
    ids=["tp and preemption", "expert parallelism"],
)
def test_pausing_for_masks_changes_no_token(tiny, monkeypatch, layout):
    word = StructuredOutputsParams(regex="[a-z]{20,30}[0-9]")
    params = [
        SamplingParams(n=3, seed=1, max_tokens=40, structured_outputs=word, presence_penalty=1),
        PLAIN.clone(),
    ]
    params[1].seed, pauses = 2, []
    original = manager.StructuredOutputManager.masks
    monkeypatch.setattr(
        manager.StructuredOutputManager, "masks", lambda *x: pauses.extend((found := original(*x))[1]) or found
    )
    with start(tiny("mixtral"), **layout) as engine:
        wanted, before = engine.generate(["abc", "de"], params, use_tqdm=False), len(pauses)
        monkeypatch.setattr(mask_client, "wait", lambda *_: None)  # so that every mask is late
        assert tokens_of(engine.generate(["abc", "de"], params, use_tqdm=False)) == tokens_of(wanted)
        assert len(pauses) - before >= 60
        assert "ep" in layout or engine.status()["replicas"][0]["preemptions"]


def test_a_prompt_is_scored_once_for_all_its_choices(llm, tiny):
    (prompt,) = tiny().prompts(70, seed=3)
    one = asyncio.run(finish(llm, SamplingParams(prompt_logprobs=2, max_tokens=2, seed=5), prompt))
    before = llm.status()["replicas"][0]["cached_tokens"]
    many = asyncio.run(finish(llm, SamplingParams(prompt_logprobs=2, max_tokens=2, seed=0, n=8), prompt))
    assert llm.status()["replicas"][0]["cached_tokens"] - before == 7 * 64
    assert (many.prompt_logprobs, many.outputs[5].token_ids) == (one.prompt_logprobs, one.outputs[0].token_ids)


def test_a_long_prompts_scores_reach_the_front_process_packed_and_whole(llm, tiny, monkeypatch):
    (prompt,), decoded, decode = tiny().prompts(500, seed=4), [], msgspec.msgpack.decode

    def note_size(data, **options):
        result = decode(data, **options)
        decoded.extend([len(result)] if options.get("type") == list[TokenLogprobs] else [])
        return result

    monkeypatch.setattr(msgspec.msgpack, "decode", note_size)
    params = SamplingParams(prompt_logprobs=3, logprobs=0, max_tokens=1, temperature=0)
    result = asyncio.run(finish(llm, params, prompt))
    assert decoded == [256, 243] and max(logprob_gaps(tiny().model, result)) < 1e-3


def test_choices_with_large_settings_go_to_the_replica_a_few_at_a_time(llm, monkeypatch):
    sizes, send = [], Fleet.send

    def note_size(fleet, rank, message):
        sizes.extend([len(message.requests)] if isinstance(message, Submit) else [])
        send(fleet, rank, message)

    monkeypatch.setattr(Fleet, "send", note_size)
    monkeypatch.setattr(dispatcher, "_MAX_VALUES_PER_DISPATCH", 1000)
    asyncio.run(finish(llm, SamplingParams(n=10, max_tokens=1, logit_bias=dict.fromkeys(range(300), 1))))
    assert sizes == [4, 4, 2]


def test_choices_that_wait_for_the_prompts_scores_fail_with_the_first(llm):
    nothing = StructuredOutputsParams(grammar='start: start "a"')
    result = asyncio.run(finish(llm, SamplingParams(prompt_logprobs=1, n=3, structured_outputs=nothing)))
    assert [choice.finish_reason for choice in result.outputs] == ["error"] * 3


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_huge_word_is_refused_and_a_huge_text_is_cut_before_it_is_tokenized(llm, monkeypatch, side):
    params = SamplingParams(truncate_prompt_tokens=5, truncation_side=side, max_tokens=1)
    with pytest.raises(ValueError, match="15000000 bytes"):
        asyncio.run(finish(llm, params, "a" * 15_000_000))
    monkeypatch.setattr(llm._engine.input_processor.tokenizer, "max_text_bytes", 1000)
    kept = asyncio.run(finish(llm, params, "first " + "西安 " * 2000 + "final")).prompt_token_ids
    assert llm.get_tokenizer().decode(kept) == {"left": "final", "right": "first"}[side]
