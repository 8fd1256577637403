from tests.support.engines import assert_equal_to_reference, generate, start

ROWS, CONTEXT = 2100, 2**20


def test_rows_past_two_to_the_31_entries_hold_their_own_tokens(tiny):
    """On the CPU the table takes memory only where it is written."""
    model = tiny("llama", max_position_embeddings=CONTEXT)
    prompts = [[1 + row % 50, 1 + row // 50] for row in range(ROWS)]
    sizes = {"max_num_seqs": ROWS, "max_num_batched_tokens": 2 * ROWS, "max_model_len": CONTEXT, "block_size": 256}
    with start(model, **sizes) as llm:
        results = generate(llm, prompts, max_tokens=3, repetition_penalty=1.1)
    assert_equal_to_reference(model, results[:3] + results[-3:])
