import dataclasses
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dotspec import RequestError
from dotspec.options import Options

NAMES = [field.name for field in dataclasses.fields(Options)]
REFUSED = {
    "max_tokens": [-1, 1.5, "9", True],
    "draft_tokens": [-1, "many", 2.0, np.arange(2)],
    "drafter": ["eagle", 3, object(), ["mtp"]],
    "draft_vocab": ["short", 8192],
    "temperature": [-0.1, math.nan, math.inf, "hot", 10**400],
    "top_k": [-1, 0.5],
    "top_p": [-0.1, 1.1, math.nan],
    "min_p": [-0.1, 1.1],
    "seed": [1.5, "1"],
    "repeat_penalty": [0, -1, math.inf],
    "repeat_last_n": [-2, 1.5],
    "cache_salt": [1],
    "cache_reuse": ["page"],
    "prompt_progress": [1],
    "presence_penalty": [math.nan, math.inf],
    "frequency_penalty": [math.nan, -math.inf],
    "logit_bias": [[1], {301: 1}, {-1: 1}, {"the": 1}, {1: math.nan}, {1: math.inf}, {1: "2"}, {1: 10**400}],
    "stop": ["", [""], [1], 5, b"a"],
    "ignore_eos": [1, "yes"],
    "logprobs": [-1, True, 1.5],
}


def parse(**given):
    return Options.parse(given, 301)


def test_the_defaults_are_plain_greedy_picks():
    options = parse(**dict.fromkeys(NAMES))
    assert options == parse()
    assert (options.max_tokens, options.draft_tokens, options.drafter, options.temperature) == (8192, "auto", "auto", 0)


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_value_is_refused_by_name(name):
    for value in REFUSED[name]:
        with pytest.raises(RequestError, match=name):
            parse(**{name: value})


@pytest.mark.parametrize(("name", "advice"), [("temprature", "'temperature'"), ("mirostat", "The options are")])
def test_an_unknown_option_is_refused_with_advice(name, advice):
    with pytest.raises(RequestError, match=f"{name}.*{advice}"):
        parse(**{name: None})


def test_values_may_come_from_json_or_numpy():
    options = parse(top_k=np.int64(3), top_p=np.float32(0.5), stop="x", logit_bias={"7": -100, 8: -(10**400)})
    assert (options.top_k, options.top_p, options.stop) == (3, 0.5, ("x",))
    assert options.logit_bias == {7: -100, 8: -math.inf}


extremes = st.sampled_from([0, 1, 10**400, -(10**400), 1e6, -1e6, 1e-6, 5e-324, 1e30, -1e30, -1e300])
values = extremes | st.floats() | st.integers(-3, 400) | st.text(max_size=3) | st.booleans() | st.none()


@pytest.mark.filterwarnings("error")
@settings(max_examples=250)
@given(
    st.dictionaries(st.sampled_from(NAMES[1:]), values | st.lists(values, max_size=2), max_size=2),
    st.dictionaries(st.sampled_from([97, 98]), extremes),
)
def test_any_value_either_works_or_is_refused(zoo, given, bias):
    options = {"max_tokens": 3, "temperature": 1, "seed": 0, "logit_bias": bias} | given
    try:
        reply = zoo.engine("hybrid").generate([97], **options)
    except RequestError as error:
        assert any(name in str(error) for name in [*given, "logit_bias"])
    else:
        assert 1 <= len(reply.tokens) <= 3
