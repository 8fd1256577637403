from dist_engine import SamplingParams
from dist_engine.scheduler.scheduler import Scheduler
from tests.support.engines import start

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
