"""What is costly only after the request was accepted: a later mask, or the check of the reply."""

import asyncio
from contextlib import aclosing

import pytest

from dist_engine import AsyncLLM, SamplingParams, StructuredOutputsParams

# After "xxxa", one mask takes llguidance about a second, and doubles the memory that compiling took.
SLOW = SamplingParams(
    structured_outputs=StructuredOutputsParams(grammar=f'start: "xxx" /{"a?" * 13_000}b/'),
    logit_bias={64: 100},  # "a"
)
LETTERS = SamplingParams(structured_outputs=StructuredOutputsParams(regex="[a-z]{12}"), seed=0)
PLAIN = SamplingParams(max_tokens=12, ignore_eos=True)


def start(tiny):
    return AsyncLLM(tiny().path, device="cpu", dtype="float32", distributed_executor_backend="inline")


@pytest.fixture(scope="module")
def llm(tiny):
    with start(tiny) as running:
        yield running


async def finish(llm, params):
    return [result async for result in llm.generate("a", params)][-1].outputs[0]


def test_plain_and_structured_requests_finish_while_one_mask_is_computed(llm):
    async def use():
        await finish(llm, LETTERS)
        async with aclosing(llm.generate("a", SLOW)) as results:
            while (await anext(results)).outputs[0].text != "xxxa":
                pass
            next_token = asyncio.ensure_future(anext(results))
            plain, letters = await asyncio.gather(finish(llm, PLAIN), finish(llm, LETTERS))
            assert not next_token.done()
            next_token.cancel()
            await asyncio.wait([next_token])
        assert (len(plain.token_ids), len(letters.text)) == (12, 12)

    asyncio.run(use())


def test_a_mask_that_takes_too_much_memory_fails_its_own_request_alone(tiny, monkeypatch):
    monkeypatch.setattr("dist_engine.structured.mask_client.MEMORY_BYTES", 800 << 20)
    monkeypatch.setattr("dist_engine.process_pool.lanes._SLOW_MEMORY_BYTES", 800 << 20)

    async def use():
        wanted = await finish(llm, LETTERS)
        huge = asyncio.create_task(finish(llm, SLOW))
        while not huge.done():
            assert (await finish(llm, LETTERS)).text == wanted.text
            await asyncio.wait([huge], timeout=0.2)
        return huge.result()

    with start(tiny) as llm:
        choice = asyncio.run(use())
    assert (choice.text, choice.finish_reason) == ("xxxa", "error")
    assert "MiB of memory" in choice.stop_reason


def test_the_python_api_names_the_keyword_that_a_reply_breaks(llm):
    def pair_of(**items):
        schema = {"type": "array", "minItems": 2, "maxItems": 2, "uniqueItems": True, **items}
        wish = StructuredOutputsParams(json=schema, disable_any_whitespace=True)
        return asyncio.run(finish(llm, SamplingParams(structured_outputs=wish)))

    same = pair_of(items={"const": 1})
    assert (same.text, same.finish_reason) == ("[1,1]", "error")
    assert "uniqueItems" in same.stop_reason
    different = pair_of(prefixItems=[{"const": 1}, {"const": 2}])
    assert (different.text, different.finish_reason) == ("[1,2]", "stop")


def test_a_check_that_takes_too_long_is_ended_while_others_are_delivered(llm, monkeypatch):
    monkeypatch.setattr("dist_engine.structured.reply_check.MAX_CHECK_SECONDS", 0.5)
    # Each level doubles the work.
    levels = {f"l{n}": {"allOf": [{"$ref": f"#/$defs/l{n + 1}"}] * 2} for n in range(40)} | {"l40": True}
    schema = {"const": 1, "not": {"not": {"$ref": "#/$defs/l0"}}, "$defs": levels}

    async def use():
        wish = StructuredOutputsParams(json=schema, disable_any_whitespace=True)
        async with aclosing(llm.generate("a", SamplingParams(structured_outputs=wish))) as results:
            await anext(results)
            last = asyncio.ensure_future(anext(results))
            await finish(llm, SamplingParams(max_tokens=3, ignore_eos=True))
            assert not last.done()
            return (await last).outputs[0]

    assert "takes more than 0.5 seconds" in asyncio.run(use()).stop_reason
