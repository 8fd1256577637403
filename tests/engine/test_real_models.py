"""Published checkpoints, with the ranks as processes."""

import asyncio

import agents
import openai
import pytest

from tests.support.checkpoints import SMOLLM
from tests.support.engines import assert_equal_to_reference, generate, start
from tests.support.fp8 import load_reference
from tests.support.servers import Server

pytestmark = pytest.mark.slow
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GRANITE4 = "ibm-granite/granite-4.0-350m"
TEXTS = ["The capital of France is", "西安有什么好玩的地方", "def fibonacci(n):\n", "It was the best of times, " * 9]


@pytest.fixture(scope="module")
def smollm():
    return load_reference(SMOLLM)


@pytest.mark.parametrize("layout", [{"tp": 1}, {"tp": 2}, {"tp": 2, "dcp": 2}, {"tp": 2, "dp": 2}], ids=str)
def test_smollm_equals_transformers(smollm, layout):
    with start(SMOLLM, distributed_executor_backend="mp", max_num_batched_tokens=48, **layout) as llm:
        prompts = [llm.get_tokenizer().encode(text) for text in TEXTS]
        assert_equal_to_reference(smollm, generate(llm, prompts, prompt_logprobs=1))


def test_the_readmes_server_answers_the_openai_client():
    flags = "--max_model_len 4096 --tensor_parallel_size 2 --data_parallel_size 2 --dtype auto".split()
    with Server(SMOLLM, *flags, "--served-model-name", SMOLLM) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")

        def answer(question):
            messages = [{"role": "user", "content": question}]
            reply = client.chat.completions.create(model=SMOLLM, messages=messages, max_tokens=12, temperature=0)
            return reply.choices[0].message.content

        assert "Paris" in answer("What is the capital of France?")
        assert answer("西安有什么好玩的地方").strip("\ufffd")


def test_granite_with_shared_experts_equals_transformers_with_one_request_and_with_many():
    with start(GRANITE, distributed_executor_backend="mp", dp=2, ep=True, max_model_len=256) as llm:
        prompts = [llm.get_tokenizer().encode(text) for text in TEXTS]
        results = generate(llm, prompts[:1], max_tokens=4)
        assert sorted(replica["generation_tokens"] for replica in llm.status()["replicas"]) == [0, 4]
        results += generate(llm, [*prompts, prompts[3][:7], prompts[1][:1]], max_tokens=4)
    assert_equal_to_reference(load_reference(GRANITE), results)


def test_granite_4_equals_transformers():
    with start(GRANITE4, tp=2, dcp=2, max_model_len=256, max_num_batched_tokens=48) as llm:
        results = generate(llm, [llm.get_tokenizer().encode(text) for text in TEXTS], max_tokens=4, prompt_logprobs=1)
    assert_equal_to_reference(load_reference(GRANITE4), results)


def test_granite_4_chooses_a_tool_and_answers_from_its_result():
    agents.set_tracing_disabled(True)
    calls = []

    @agents.function_tool
    def get_stock_price(ticker: str) -> str:
        """Get the current price of a stock."""
        calls.append(ticker)
        return "12 dollars"

    @agents.function_tool
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        calls.append(city)
        return "Snow, and 17 degrees Fahrenheit"

    async def ask(url):
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
            model, settings = agents.OpenAIChatCompletionsModel("m", client), agents.ModelSettings(temperature=0)
            agent = agents.Agent("helper", tools=[get_stock_price, get_weather], model=model, model_settings=settings)
            return (await agents.Runner.run(agent, "What is the weather in Oslo right now?", max_turns=3)).final_output

    with Server(
        GRANITE4, "--max-model-len", 1024, "--enable-auto-tool-choice", "--tool-call-parser", "hermes"
    ) as server:
        answer = asyncio.run(ask(server.url))
    assert calls == ["Oslo"] and "17" in answer
