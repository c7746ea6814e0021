import numpy as np
import pytest

from dotspec.decoders import MtpSpeculativeDecoder
from dotspec.drafters.short_list import SINGLES, ShortList, draft_scores
from dotspec.nn.output import BAND, Output
from tests.decoders.steering import outcome
from tests.kernels.running import assert_same_bits, normal

SIZE = 3 * BAND + 1001
PADDED = {"padding": SIZE - 301, "layers": 2}  # the padding stands for rare tokens
RARE = range(BAND, SIZE)


def narrow_list(always=()):
    """Its matrix is so costly that no number of misses would widen it."""
    return ShortList(SIZE, 1e3, always)


def listed(output, short):
    """The rare tokens on a list. All of its tokens must have the logits that the whole matrix gives them."""
    hidden = normal(1, output.matrix.columns)
    ((ids, logits),) = draft_scores(output, hidden, [short])
    ids = np.arange(len(logits)) if ids is None else ids
    assert (np.diff(ids) > 0).all() and ids[BAND - 1] == BAND - 1
    assert_same_bits(logits, output(hidden)[0, ids])
    return ids[BAND:].tolist()


@pytest.mark.parametrize("quant", ["F32", "F16", "Q8_0", "Q4_K", "Q6_K"])
def test_rare_tokens_of_the_text_join_with_their_true_logits(zoo, quant):
    output, short = zoo.engine("llama", PADDED | {"quant": quant}).model.output, narrow_list()
    short.observe([5])
    assert short.is_short and listed(output, short) == []
    short.observe([RARE[-1], 7, RARE[0], RARE[-1]])
    assert listed(output, short) == [RARE[0], RARE[-1]]
    short.observe(RARE[200:0:-1])
    assert listed(output, short) == [*RARE[:201], RARE[-1]]


def test_end_tokens_and_the_trunks_runners_up_join(zoo):
    short, logits = narrow_list(always=[RARE[9]]), np.full(SIZE, -30, np.float32)
    logits[[5, RARE[1], RARE[2]]] = 0, -1, -20
    short.observe([5], logits)
    assert listed(zoo.engine("llama", PADDED).model.output, short) == [RARE[1], RARE[9]]


@pytest.mark.parametrize("counts", [(SINGLES - 3, 10, 10), (5, SINGLES + 900, 1), (SINGLES, SINGLES)], ids=str)
def test_the_oldest_rare_tokens_make_way_and_may_return(zoo, counts):
    output, short, seen = zoo.engine("llama", PADDED | {"quant": "Q8_0"}).model.output, narrow_list(), 0
    for count in counts:
        short.observe(RARE[seen : seen + count])
        seen += count
        assert listed(output, short) == list(RARE[:seen][-SINGLES:])
    short.observe(RARE[:1])
    assert RARE[0] in listed(output, short)


def test_a_list_takes_the_bands_that_the_text_uses_and_drops_them_again():
    short = ShortList(248_320, 0.33, [])
    short.observe([5] * 300)
    narrow = short.bands
    short.observe(range(150_000, 150_300))  # a script whose tokens have high ids
    assert 150_400 in short and set(short.bands) - set(narrow) == {150_400 // BAND} and len(narrow) <= 8
    short.observe([5] * 3000)
    assert 150_400 not in short and 150_299 in short


def test_listed_bands_have_their_true_logits(zoo):
    short = ShortList(SIZE, 0.3)
    short.observe([*range(2 * BAND, 2 * BAND + 200), SIZE - 1])
    assert short.bands == [0, 2]
    assert listed(zoo.engine("llama", PADDED).model.output, short) == [*range(2 * BAND, 3 * BAND), SIZE - 1]


def test_a_heads_favourites_take_the_place_of_the_first_band(zoo):
    whole, hidden = zoo.engine("llama", PADDED | {"quant": "Q8_0"}).model.output, normal(1, 64)
    output = Output(whole.backend, whole.matrix, favourites=[RARE[7], 3, 90])
    short = ShortList(SIZE, 0.3, favourites=output.favourites)
    short.observe([90, 5, *[3] * 300])
    ((ids, logits),) = draft_scores(output, hidden, [short])
    assert ids.tolist() == [3, 5, 90, RARE[7]]
    assert_same_bits(logits, whole(hidden)[0, ids])


def test_lists_of_different_widths_share_a_batch(zoo):
    output, hidden = zoo.engine("llama", PADDED).model.output, normal(3, 64)
    lists = [narrow_list(RARE[:3]), None, ShortList(SIZE, 0, RARE[:3])]
    for short in (lists[0], lists[2]):
        short.observe([5])
    scores = draft_scores(output, hidden, lists)
    assert [len(logits) for _, logits in scores] == [BAND + 3, SIZE, SIZE]
    for (ids, logits), whole in zip(scores, output(hidden), strict=True):
        assert_same_bits(logits, whole if ids is None else whole[ids])


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize("name", ["hybrid-3", "window", "llama"])
def test_the_list_changes_drafts_and_never_the_reply(zoo, name, temperature):
    draft = {"draft": zoo.path(name, **PADDED)} if name == "llama" else {}
    engine = zoo.engine(name, PADDED if name != "window" else {"padding": PADDED["padding"]}, **draft)
    options = {"max_tokens": 40, "temperature": temperature, "seed": 1, "logprobs": 1, "repeat_penalty": 1.3}
    plain = engine.generate([97] * 200, draft_tokens=0, **options)
    short, full = (engine.generate([97] * 200, draft_tokens=3, draft_vocab=v, **options) for v in ("auto", "full"))
    assert outcome(short) == outcome(full) == outcome(plain) and max(plain.tokens) in RARE
    if draft and not temperature:  # the model drafts for itself, so only a token that the list lacks is rejected
        assert 0 < short.stats.accepted < short.stats.drafted and full.stats.accepted == full.stats.drafted


def test_a_rare_token_of_the_prompt_can_be_drafted(zoo):
    decoder, rare = MtpSpeculativeDecoder(zoo.engine("hybrid", PADDED).model), RARE[-1]
    sequence = decoder.start([rare, *[97] * 200], logit_bias={rare: 200, 98: 100, 99: 300}, presence_penalty=250)
    assert sequence.tokens[-1] == 99 and sequence.short_list.is_short
    assert decoder.draft([sequence], [2]) == [[rare, 98]]
