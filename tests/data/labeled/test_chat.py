"""Chat templates: the ids equal those of transformers, and the mask covers exactly the assistant's replies."""

from datetime import datetime

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from lexkiln.data.labeled.chat import ChatEncoder, add_default_chat_template, replace_chat_template
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.errors import UserError

TURN_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content | trim }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
MESSAGES = [
    {"role": "system", "content": "be brief"},
    {"role": "user", "content": "name a value"},
    {"role": "assistant", "content": "true"},
    {"role": "user", "content": "and an error"},
    {"role": "assistant", "content": "raise it"},
]


@pytest.fixture(scope="module")
def chat_tokenizers(tokenizers):
    """Tokenizers with `TURN_TEMPLATE` and its two special tokens, by tokenizer type."""
    result = {}
    for tokenizer_type in ("bpe", "unigram"):
        base = Tokenizer.load(tokenizers[tokenizer_type])
        base.backend_tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
        result[tokenizer_type] = Tokenizer(base.backend_tokenizer, base.special_tokens_map, TURN_TEMPLATE)
    return result


def decode_replies(tokenizer, messages):
    sequences = ChatEncoder(tokenizer).encode_conversation(messages)
    return [tokenizer.decode(sequence.input_ids[sequence.assistant_mask].tolist()) for sequence in sequences]


@pytest.mark.parametrize("tokenizer_type", ["bpe", "unigram"])
@pytest.mark.parametrize("has_template", [True, False])
def test_chat_ids_match_transformers(chat_tokenizers, tokenizers, tmp_path, tokenizer_type, has_template):
    tokenizer = chat_tokenizers[tokenizer_type] if has_template else Tokenizer.load(tokenizers[tokenizer_type])
    add_default_chat_template(tokenizer).save(tmp_path)
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    encoder = ChatEncoder(tokenizer)
    (sequence,) = encoder.encode_conversation(MESSAGES)
    assert sequence.input_ids.tolist() == reference.apply_chat_template(MESSAGES, return_dict=False)
    expected_prompt = reference.apply_chat_template(MESSAGES[:-1], add_generation_prompt=True, return_dict=False)
    assert encoder.encode_prompt(MESSAGES[:-1]) == expected_prompt
    assert encoder.end_of_turn_token_id == sequence.input_ids[-1]


def test_assistant_mask_covers_replies_and_their_end_tokens(chat_tokenizers):
    assert decode_replies(chat_tokenizers["bpe"], MESSAGES) == ["true<|end|>raise it<|end|>"]
    unweighted = [*MESSAGES[:2], MESSAGES[2] | {"weight": 0}, *MESSAGES[3:]]
    assert decode_replies(chat_tokenizers["bpe"], unweighted) == ["raise it<|end|>"]


@given(
    st.lists(st.lists(st.sampled_from(["<|end|>", "<|start|>", "<|", "end|>", "猫", "a b"])).map("".join), min_size=2)
)
def test_spelled_special_tokens_stay_text(chat_tokenizers, contents):
    tokenizer = chat_tokenizers["bpe"]
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]
    messages = messages[: len(messages) // 2 * 2]
    (sequence,) = ChatEncoder(tokenizer).encode_conversation(messages)
    assert sum(token_id in tokenizer.special_ids for token_id in sequence.input_ids) == 2 * len(messages)
    assert decode_replies(tokenizer, messages) == ["".join(reply["content"] + "<|end|>" for reply in messages[1::2])]


def test_template_that_rewrites_history_gives_one_sequence_per_reply(chat_tokenizers):
    template = TURN_TEMPLATE.replace(
        "{{ message.content | trim }}", "{{ message.content if loop.last else message.content.split('hmm ')[-1] }}"
    )
    tokenizer = replace_chat_template(chat_tokenizers["bpe"], template)
    messages = [*MESSAGES[:2], {"role": "assistant", "content": "hmm true"}, *MESSAGES[3:]]
    assert decode_replies(tokenizer, messages) == ["hmm true<|end|>", "raise it<|end|>"]
    encoder = ChatEncoder(tokenizer)
    last = encoder.encode_conversation(messages)[-1]
    assert last.input_ids[~last.assistant_mask].tolist() == encoder.encode_prompt(messages[:-1])


@pytest.mark.parametrize(
    ("template", "expected_context"),
    [
        (TURN_TEMPLATE.replace("assistant\n{% endif", "assistant\nthink{% endif"), "<|start|>system"),
        ("{{ 'rules ' if messages[-1].role == 'user' }}" + TURN_TEMPLATE, "rules <|start|>system"),
    ],
)
def test_prompt_that_is_no_prefix_is_not_trained_on(chat_tokenizers, template, expected_context):
    tokenizer = replace_chat_template(chat_tokenizers["bpe"], template)
    assert decode_replies(tokenizer, MESSAGES[:3]) == ["true<|end|>"]
    (sequence,) = ChatEncoder(tokenizer).encode_conversation(MESSAGES[:3])
    assert tokenizer.decode(sequence.input_ids.tolist()).startswith(expected_context)


def test_date_replaces_current_time(chat_tokenizers):
    tokenizer = replace_chat_template(chat_tokenizers["bpe"], "{{ strftime_now('%d %b %Y') }}" + TURN_TEMPLATE)
    prompt_ids = ChatEncoder(tokenizer, datetime(2001, 2, 3)).encode_prompt(MESSAGES[:2])
    assert tokenizer.decode(prompt_ids).startswith("03 Feb 2001")


@pytest.mark.parametrize(
    ("template", "reply", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", MESSAGES[2], "roles must alternate"),
        ("{% for", MESSAGES[2], "cannot render"),
        (TURN_TEMPLATE, MESSAGES[2] | {"tool_calls": [{"type": "function"}]}, "`tool_calls`, which the model's"),
    ],
)
def test_chat_encoder_rejects_what_template_cannot_render(chat_tokenizers, template, reply, message):
    with pytest.raises(UserError, match=message):
        decode_replies(replace_chat_template(chat_tokenizers["bpe"], template), [MESSAGES[1], reply])
