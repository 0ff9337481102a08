"""What reaches the model is what it would meet: no padding, and no control token by accident."""

from pathlib import Path

import numpy as np
import pytest

from ggufkit.calibrate.sample import sample_of
from ggufkit.container.metadata import Kind, Value, text
from ggufkit.container.model import PlannedModel
from ggufkit.errors import InputError
from ggufkit.job import Job
from ggufkit.text.corpus import BREAK, Corpus, read_tokens
from ggufkit.text.omissions import Omissions
from ggufkit.text.token_ids import PaddingRemover
from ggufkit.text.tokenizer import Tokenizer
from tests.helpers import put
from tests.text.conversations import call, said
from tests.text.reading import lines

SPECIALS = {"<unk>": 2, "<s>": 3, "</s>": 3, "<|turn|>": 3, "<pad>": 3, "<note>": 4, "▁": 1}
UNK, BOS, EOS, TURN, PAD, NOTE, _ = range(7)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.content }}"
    "{{ m.tool_calls | tojson if m.tool_calls }}</s>{% endfor %}"
)
SPELT = "it ends in </s>, after <s> and <|turn|> and a <note>"


def model_with(template=TEMPLATE, pad=None, first_type=2):
    """Each character is a token, and BOS is added."""
    tokens = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256))]
    types = [first_type, *[*SPECIALS.values()][1:], *[6] * 256]
    keys = {
        "ggml.model": text("llama"),
        "ggml.tokens": Value.array(Kind.STRING, tokens),
        "ggml.token_type": Value.array(Kind.I32, types),
        "chat_template": text(template),
    }
    if pad is not None:
        keys["ggml.padding_token_id"] = Value.of(Kind.U32, pad)
    return PlannedModel(Path("toy.gguf"), {f"tokenizer.{key}": keys[key] for key in keys}, {})


def ids_of(path, **options):
    batches = read_tokens(Corpus((Path(path),)), Tokenizer(model_with(**options)))
    return np.concatenate(list(batches)).tolist()


def specials_in(path, **options):
    return [each for each in ids_of(path, **options) if 0 <= each <= NOTE]


def test_plain_text_that_spells_control_tokens_is_only_text():
    put("a.txt", SPELT)
    assert specials_in("a.txt") == specials_in(lines({"text": SPELT})) == [BOS, NOTE]


def test_a_message_or_a_call_that_spells_control_tokens_is_only_text():
    turn = said("assistant", "<s>", tool_calls=[call(1, "write", words="</s>")])
    log = lines({"messages": [said("user", SPELT), turn]})
    assert specials_in(log) == [BOS, TURN, NOTE, EOS, TURN, EOS]
    plain = Tokenizer(model_with()).encode_all([SPELT], plain=True)[0].tolist()
    assert ids_of(log)[: len(plain) + 4] == [BREAK, BOS, TURN, *plain, EOS]


def test_a_template_still_finds_the_tokens_that_it_cuts_messages_at():
    cutting = "{% for m in messages %}{{ m.content.split('<pad>')[-1] }}{% endfor %}"
    log = lines({"messages": [said("user", "thought<pad></s>")]})
    put("a.txt", "</s>")
    assert ids_of(log, template=cutting) == ids_of("a.txt")


@pytest.mark.parametrize("start", ["", "<s>", "<s><s>"])
def test_text_that_was_laid_out_keeps_its_control_tokens_and_gets_one_bos(start):
    laid_out = f"{start}<|turn|>Hello</s>"
    put("a.txt", laid_out)
    assert specials_in("a.txt") == specials_in(lines({"text": laid_out})) == [BOS, TURN, EOS]


def test_a_prompt_that_was_sent_to_a_server_keeps_its_control_tokens_however_it_starts():
    prompt = "USER: Hello</s>"
    put("prompts/000001234567.txt", prompt)
    logged = lines({"model": "m", "prompt": prompt})
    assert specials_in("prompts") == specials_in(logged) == [BOS, EOS]


TEXT = [BOS, 70, 71, 71, 72]


@pytest.mark.parametrize(
    ("row", "options", "left"),
    [
        (TEXT + [PAD] * 9, {"pad": PAD}, TEXT),
        ([*TEXT, PAD], {"pad": PAD}, TEXT),
        ([PAD] * 9 + TEXT, {"pad": PAD}, TEXT),
        (TEXT + [PAD] * 9, {}, TEXT),
        (TEXT + [UNK] * 9, {}, TEXT),
        (TEXT + [EOS] * 9, {"pad": EOS}, [*TEXT, EOS]),
        ([EOS] * 9 + TEXT + [EOS], {}, [*TEXT, EOS]),
        ([EOS, *TEXT], {"pad": EOS}, TEXT),
        ([BOS] * 9 + TEXT, {}, TEXT),
        (TEXT + [BOS] * 9, {}, TEXT),
        ([-100] * 9 + TEXT + [-100] * 9, {}, TEXT),
        ((TEXT + [PAD] * 9) * 3, {"pad": PAD}, TEXT * 3),
        ([*TEXT, EOS, *TEXT, TURN, 70, 70], {"pad": EOS}, [*TEXT, EOS, *TEXT, TURN, 70, 70]),
    ],
    ids=range(13),
)
def test_padding_is_left_out_of_token_ids(row, options, left, caplog):
    np.save("ids.npy", np.array([row, [EOS] * len(row), row]))
    assert ids_of("ids.npy", **options) == [BREAK, *left] * 2
    assert f"padding token: {3 * len(row) - 2 * len(left)}" in caplog.text
    padding = PaddingRemover(Tokenizer(model_with(**options)), "ids.npy", Omissions())
    chunks = np.split(np.array(row), range(3, len(row), 3))
    assert np.concatenate(list(padding.remove(chunks))).tolist() == left


def test_zeros_are_padding_at_the_end_of_a_row_and_text_inside_it():
    np.save("ids.npy", np.array([[70, 0, 0, 71, 0, 0], [70, 71, 72, 73, 74, 0]], np.uint16))
    expected = [BREAK, 70, 0, 0, 71, BREAK, 70, 71, 72, 73, 74, 0]
    assert ids_of("ids.npy", first_type=1) == expected


def test_a_row_of_a_million_ids_is_read_whole():
    row = np.arange(1_000_000) % 200 + 10
    np.save("ids.npy", row)
    assert ids_of("ids.npy") == [BREAK, *row.tolist()]


def test_labels_that_hide_part_of_a_row_are_refused():
    np.save("ids.npy", np.array([[70, -100, 71]]))
    with pytest.raises(InputError, match="Save the input ids"):
        ids_of("ids.npy")


def sample(path, limit=4096, **options):
    return sample_of(model_with(**options), Corpus((Path(path),)), limit, Job())


def test_no_window_of_a_calibration_starts_with_two_bos():
    np.save("ids.npy", np.tile([70, BOS, 71, 72], 1024))
    taken = sample("ids.npy")
    for windows in (taken.windows, taken.probes):
        assert (windows[:, 0] == BOS).all() and (windows[:, 1] != BOS).all()


PROSE = "the old bell near the river rings at dawn " * 4
CHAT = {"messages": [said("user", PROSE), said("assistant", PROSE)]}
WORDS_ONLY = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


@pytest.mark.parametrize(
    ("records", "template", "added"),
    [
        ([{"text": PROSE}] * 20, TEMPLATE, True),
        ([{"text": SPELT}] * 60, TEMPLATE, True),
        ([{"text": f"<s>{PROSE}</s>"}] * 20, WORDS_ONLY, True),
        ([{"text": PROSE * 300}, CHAT, {"text": PROSE * 900}], TEMPLATE, True),
        ([CHAT] * 9, TEMPLATE, False),
        ([CHAT] * 9, WORDS_ONLY, False),
        ([{"text": f"<|turn|>{PROSE}</s>"}] * 20, TEMPLATE, False),
    ],
    ids=["many documents", "spelt", "BOS and EOS", "not sampled", "chats", "no marks", "laid out"],
)
def test_a_chat_model_is_lent_chats_just_when_its_sample_has_none(records, template, added, caplog):
    caplog.set_level("INFO")
    sample(lines(*records), template=template)
    assert ("no chat was among" in caplog.text) == added
