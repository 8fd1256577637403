import asyncio

from dist_engine import AsyncLLM, SamplingParams
from dist_engine.scheduler.scheduler import Scheduler
from tests.support.engines import start
from tests.support.processes import wait_until

VOCABULARY = 8192


def test_a_plain_request_passes_choices_that_each_list_every_token(tiny, monkeypatch):
    queued, add = [], Scheduler.add

    def note_and_add(scheduler, request):
        queued.append(request.prompt.token_ids().tolist())
        add(scheduler, request)

    monkeypatch.setattr(Scheduler, "add", note_and_add)
    bias = dict.fromkeys(range(VOCABULARY), 0.5) | {7: 100}
    params = [SamplingParams(n=128, max_tokens=2, logit_bias=bias), SamplingParams(max_tokens=1)]
    with start(tiny(vocab_size=VOCABULARY)) as llm:
        bulky, _ = llm.generate([{"prompt_token_ids": [3]}, {"prompt_token_ids": [4]}], params, use_tqdm=False)
    assert [choice.token_ids for choice in bulky.outputs] == [[7, 7]] * 128
    assert queued.index([4]) < 64


def test_an_urgent_bulky_request_is_not_held_behind_less_urgent_ones_that_wait_on_the_replica(tiny):
    bias = dict.fromkeys(range(VOCABULARY), 0.5)

    async def finishes_first(llm):
        async def run(priority, **params):
            async for _ in llm.generate([3], SamplingParams(ignore_eos=True, **params), priority=priority):
                pass

        holder = asyncio.create_task(run(1, max_tokens=20_000))
        await asyncio.to_thread(wait_until, lambda: llm.status()["replicas"][0]["running"])
        background = asyncio.create_task(run(2, n=16, max_tokens=1, logit_bias=bias))
        await asyncio.to_thread(wait_until, lambda: llm.status()["replicas"][0]["waiting"] == 16)
        await run(0, max_tokens=1, logit_bias=bias)
        return not (holder.done() or background.done())

    model = tiny(vocab_size=VOCABULARY, max_position_embeddings=32768)
    with start(model, AsyncLLM, max_num_seqs=1, scheduling_policy="priority") as llm:
        assert asyncio.run(finishes_first(llm))
