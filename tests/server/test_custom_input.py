"""Unwrapping a custom tool's text from the JSON in which the model writes it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dist_engine.server.responses.custom_input import CustomInput


def pieces_of(arguments, size, cut_off=False):
    decoder = CustomInput()
    pieces = [decoder.feed(arguments[start : start + size]) for start in range(0, len(arguments), size)]
    return [*pieces, decoder.finish(arguments, cut_off)]


@given(st.text(), st.booleans(), st.integers(1, 9))
def test_any_text_comes_out_whole_before_the_call_ends(text, ensure_ascii, size):
    *pieces, rest = pieces_of(json.dumps({"input": text}, ensure_ascii=ensure_ascii), size)
    assert ("".join(pieces), rest) == (text, "")


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "a\\nb"}', "a\nb"),
        ('{"why": "c", "input": "a"}', "a"),
        ('{"input": "a", "why": "c"}', "a"),
        ('{"input": "say "a" now"}', 'say "a" now'),
        ("*** Begin Patch", "*** Begin Patch"),
    ],
)
def test_a_slip_loses_no_text(arguments, text):
    assert "".join(pieces_of(arguments, 3)) == text


def test_an_input_that_is_cut_off_ends_before_its_last_escape():
    assert "".join(pieces_of('{"input": "ab\\ud83d', 3, cut_off=True)) == "ab"
