"""An update replaces the tower too."""

import pytest

from tests.support.engines import start
from tests.support.images import TinyVision, ask, assert_equal_with_images, picture
from tests.support.rl import trained


@pytest.mark.slow
def test_an_image_is_encoded_anew_by_the_new_tower(vision, tmp_path):
    first = vision("qwen3_vl")
    noisy = trained(first, tmp_path / "second")
    second = TinyVision(**vars(first) | vars(noisy))
    prompts = [(f"What is in {first.mark}?", [picture(50, 20)])]
    with start(first, enable_sleep_mode=True) as llm:
        ask(llm, prompts)
        llm.update_weights(second.model.state_dict())
        assert_equal_with_images(llm, second, prompts, ask(llm, prompts))
        llm.sleep(level=2)
        llm.wake_up()
        llm.update_weights(first.path)
        assert_equal_with_images(llm, first, prompts, ask(llm, prompts))
