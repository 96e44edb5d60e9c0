import pytest

from words import features, pieces, split_words


def test_features_are_words_and_pairs_in_any_script():
    assert features("It\u2019s CAFE\u0301!") == ["it's", "café", "it's café"]
    assert features("你好") == ["你", "好", "你 好"]


@pytest.mark.parametrize(
    "text",
    [
        "मुझे हिन्दी पसंद है",
        "สวัสดี น้ำ ที่นี่",
        "நான் தமிழ் பேசுகிறேன்",
        "আমি বাংলায় গান",
        "مَرْحَبًا بِكُمْ",
        "שָׁלוֹם עוֹלָם",
    ],
    ids=["Hindi", "Thai", "Tamil", "Bengali", "Arabic", "Hebrew"],
)
def test_vowel_signs_do_not_cut_a_word(text):
    assert split_words(f"({text})!") == text.split()


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("STRASSE Straße", "strasse strasse"),
        ("\u0130stanbul", "istanbul"),
        ("co\u00adoperate", "cooperate"),
        ("\u0915\u094d\u200d\u0937", "\u0915\u094d\u0937"),
        ("ภาษา\u200bไทย", "ภาษา ไทย"),
        ("\u2018it\u00b4s\u2019", "'it's'"),
        ("\uff43\uff41\uff52\uff44\u00a0\ufb01le_name", "card file name"),
        ("ok \u2764\ufe0f \u0301", "ok"),
        ("है\u0964 हाँ", "है हाँ"),
    ],
)
def test_one_word_is_one_word_however_it_was_typed(typed, plain):
    assert split_words(typed) == plain.split()


def test_only_scripts_without_spaces_have_pieces_and_those_keep_their_marks():
    assert pieces("สวัสดี") == ["สวัส", "วัสดี"]
    assert pieces("हिन्दी") == pieces("hello") == pieces("สวัสดี ครับ") == []
