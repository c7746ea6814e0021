import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dotspec import RequestError
from dotspec.decoders import MtpSpeculativeDecoder
from dotspec.models import Feed
from tests.decoders.steering import fingerprint, state_bytes
from tests.decoders.zoo import some_tokens

KINDS = ["hybrid", "window", "window-moe", "latent", "llama"]


def having_read(model, tokens, step=256):
    state = model.create_state()
    for at in range(0, len(tokens), step):
        model.forward([Feed(state, tokens[at : at + step])])
    return state


def size(arrays):
    return sum(array.nbytes for array in arrays)


# Certain rows, the tentative rows of each further pass, the share of those to keep, and whether to go on in a copy.
steps = st.tuples(
    st.sampled_from([0, 1, 2, 30, 62]), st.lists(st.integers(1, 9), max_size=3), st.floats(0, 1), st.booleans()
)


@pytest.mark.parametrize("name", KINDS)
@settings(max_examples=20)
@given(st.lists(steps, min_size=1, max_size=5))
def test_any_history_leaves_the_state_of_the_tokens_that_were_kept(zoo, name, history):
    model, kept = zoo.engine(name).model, [1]
    state = having_read(model, kept)
    for seed, (certain, passes, share, copies) in enumerate(history):
        if certain:
            kept += some_tokens(certain, seed)
            model.forward([Feed(state, kept[-certain:])])
        tentative = []
        for rows in passes:
            tentative += some_tokens(rows, len(tentative))
            model.forward([Feed(state, tentative[-rows:], drafts=rows)])
        state.commit(count := round(share * len(tentative)))
        kept += tentative[:count]
        state = state.copy(state.length) if copies else state
    assert fingerprint(model, state) == fingerprint(model, having_read(model, kept))


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("length", [63, 64, 65, 200])
def test_a_copy_and_its_original_do_not_disturb_each_other(zoo, name, length):
    model = zoo.engine(name).model
    original = having_read(model, some_tokens(length), step=50)
    twin, before = original.copy(length), state_bytes(original)
    model.forward([Feed(twin, some_tokens(70, 1), drafts=9)])
    assert state_bytes(original) == before
    before = state_bytes(twin)
    model.forward([Feed(original, some_tokens(70, 2))])
    assert state_bytes(twin) == before


@pytest.mark.parametrize("name", ["llama", "latent", "window"])
@pytest.mark.parametrize("length", [1, 63, 64, 100])
def test_attention_rewinds(zoo, name, length):
    model, tokens = zoo.engine(name).model, some_tokens(140)
    state = having_read(model, tokens)
    before = state_bytes(state)
    assert state.can_rewind
    assert fingerprint(model, state.copy(length)) == fingerprint(model, having_read(model, tokens[:length]))
    assert state_bytes(state) == before


@pytest.mark.parametrize("name", ["hybrid", "window"])
def test_a_recurrence_or_a_window_that_has_moved_on_does_not_rewind(zoo, name):
    state = having_read(zoo.engine(name).model, some_tokens(140), step=10)
    assert not state.can_rewind
    with pytest.raises(RequestError, match="139"):
        state.copy(139)


def test_a_window_lets_old_pages_go(zoo):
    assert len(having_read(zoo.engine("window").model, some_tokens(500), step=5).window) <= 2


@pytest.mark.parametrize("name", KINDS)
def test_the_estimate_of_a_states_size_is_a_close_bound(zoo, name):
    model = zoo.engine(name).model
    actual = size(having_read(model, some_tokens(300), step=5).arrays())
    assert actual <= model.layout.bytes_for(300) < 1.5 * actual


def test_a_long_context_is_not_allocated_up_front(zoo):
    long, short = (
        MtpSpeculativeDecoder(zoo.engine("hybrid", {"context_length": length}).model).start([1, 2], max_tokens=10**6)
        for length in (262_144, 64)
    )
    assert long.room == 262_144 - 3
    assert size(long.state.arrays() + long.drafter_state.arrays()) < 1 << 20
    assert size(long.state.arrays()) == size(short.state.arrays())


def test_misuse_is_refused_before_a_kernel_runs(zoo):
    model, tokens = zoo.engine("hybrid").model, [1, 2, 3]
    state, bystander = model.create_state(), having_read(model, tokens)
    model.forward([Feed(state, tokens, drafts=2)])
    for misuse in (
        lambda: state.commit(3),
        lambda: state.commit(-1),
        lambda: state.copy(2),
        lambda: state.copy(-1),
        lambda: model.forward([Feed(bystander, [4]), Feed(state, [4])]),  # a certain row after tentative ones
        lambda: model.forward([Feed(bystander, [4]), Feed(bystander, [5])]),
        lambda: model.forward([Feed(state, [4], drafts=2)]),
        lambda: model.forward([Feed(state, [])]),
        lambda: model.forward([Feed(bystander, [4] * model.context)]),
        lambda: model.forward([Feed(zoo.engine("llama").model.create_state(), [4])]),
    ):
        with pytest.raises(RequestError):
            misuse()
    state.commit(2)
    assert fingerprint(model, state) == fingerprint(model, bystander)
