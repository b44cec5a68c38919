import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxunits.pipelines.features.text import hash_tokens
from ctxunits.pipelines.shards.hashing import hash_id


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("Iced  LATTE!", "iced latte"),
        ("iPhone15手机壳", "iphone15 手 手机 机 机壳 壳"),
        ("北京、烤鸭", "北 北京 京 烤 烤鸭 鸭"),
        ("\uff23\uff41\uff46\uff45\u0301", "café"),
        ("ｺｰﾋｰ", "コ コー ー ーヒ ヒ ヒー ー"),
        ("서울역", "서 서울 울 울역 역"),
        ("ชา", "ช ชา า"),
        ("हिन्दी चाय", "हिन्दी चाय"),
        ("Чай قهوة", "чай قهوة"),
        ("🍕\ufe0fnear me", "🍕 near me"),
        ("?! ", ""),
        (None, ""),
    ],
)
def test_tokens_of_each_script(text, tokens):
    hashed = hash_tokens(pa.array([text], pa.string()), 64)
    assert hashed.to_pylist() == [[hash_id(token) for token in tokens.split()]]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.none() | st.text() | st.text("ab 手机ー!"), max_size=6), st.integers(1, 5))
def test_a_text_has_the_same_first_tokens_alone_and_among_others(texts, length):
    alone = [hash_tokens(pa.array([text], pa.string()), 10_000)[0].as_py() for text in texts]
    together = hash_tokens(pa.array(texts, pa.string()), length).to_pylist()
    assert together == [tokens[:length] for tokens in alone]
