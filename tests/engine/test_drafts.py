"""A step in which a request brings several tokens, and takes several away."""

import pytest

from dist_engine.scheduler.scheduler import Scheduler
from tests.support.engines import assert_equal_to_reference, generate, start, tokens_of


@pytest.mark.parametrize("layout", [{}, {"tp": 2, "dcp": 2, "block_size": 4}], ids=str)
def test_drafts_save_steps_and_change_no_token(tiny, monkeypatch, layout):
    model, params = tiny("mistral"), {"temperature": 0.9, "seed": 2, "repetition_penalty": 1.3, "max_tokens": 30}
    prompts, finish, sizes = model.prompts(5, 40), Scheduler.finish, []
    with start(model, **layout) as llm:
        wanted = tokens_of(generate(llm, prompts, **params))

        def finish_and_guess(scheduler, result):
            outputs = finish(scheduler, result)
            sizes.extend(len(output.tokens) for output in outputs)
            for request_id, running in scheduler._queues.running.by_id.items():
                ahead = running.length - running.request.prompt_len
                right = wanted[request_id % 2][ahead : ahead + len(sizes) % 4]
                scheduler.propose(request_id, [*right, 300])
            return outputs

        monkeypatch.setattr(Scheduler, "finish", finish_and_guess)
        results = generate(llm, prompts, **params)
    assert tokens_of(results) == wanted and max(sizes) > 2
    assert_equal_to_reference(model, results)
