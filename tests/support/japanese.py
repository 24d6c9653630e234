"""A small BertJapaneseTokenizer directory, laid out as Tohoku University's models are."""

import json
import string
import unicodedata

BERT_SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
JAPANESE_SENTENCES = [
    "先生はバスで京都へ行きました。",
    "学生が図書館でパンを食べた。",
    "ハスの花が庭の池に咲いている。",
    "猫と犬がデパートの前で寝る。",
]
_WORDS = ["先生", "学生", "バス", "京都", "図書", "まし", "食べ", "デパ", "##ート", "いる"]


def write_japanese_tokenizer(directory, **options):
    """Write a tokenizer that covers JAPANESE_SENTENCES. `options` override keys of its tokenizer_config.json."""
    characters = sorted(set("".join(JAPANESE_SENTENCES) + string.ascii_letters + string.digits + ".()"))
    subwords = [*_WORDS, *(f"##{character}" for character in characters)]
    is_character_level = options.get("subword_tokenizer_type") == "character"
    tokens = [*BERT_SPECIAL_TOKENS, *characters, *([] if is_character_level else subwords)]
    config = {
        "tokenizer_class": "BertJapaneseTokenizer",
        "do_lower_case": False,
        "word_tokenizer_type": "mecab",
        "subword_tokenizer_type": "wordpiece",
        "mecab_kwargs": {"mecab_dic": "unidic_lite"},
    }
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "vocab.txt").write_text("".join(f"{token}\n" for token in tokens), "utf-8")
    (directory / "tokenizer_config.json").write_text(json.dumps(config | options), "utf-8")
    return directory


def generate_unicode_variants(text):
    """Return `text` as it is, decomposed, and with half-width katakana."""
    decomposed = unicodedata.normalize("NFD", text)
    half_width = {unicodedata.normalize("NFKC", chr(code)): chr(code) for code in range(0xFF66, 0xFFA0)}
    katakana = "".join(
        unicodedata.normalize("NFD", character).translate(str.maketrans(half_width))
        if "ァ" <= character <= "ー"
        else character
        for character in text
    )
    return [text, decomposed, katakana]
