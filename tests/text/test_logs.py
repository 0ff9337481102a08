import json
from pathlib import Path

import pyarrow.parquet
import pytest

from ggufkit.errors import InputError
from tests.helpers import run
from tests.text.conversations import parts, said
from tests.text.logs import EXPORT, LAST, LOGS, REPLY, REQUEST, TIDES, WHOLE, exported
from tests.text.reading import documents, lines

pytestmark = pytest.mark.usefixtures("unconfined")

BEFORE_THE_REPLY = (
    f"T {json.dumps(TIDES['function'])};system: Be brief.;user: When?;"
    "assistant: (Look it up.) tides port=Hull;tool: 12:04;"
)
SEEN = BEFORE_THE_REPLY + "assistant: (That is noon.) At noon.;"


@pytest.mark.parametrize("form", LOGS)
def test_an_exchange_reads_alike_however_it_was_logged(form, caplog):
    assert documents(lines(*LOGS[form], *LOGS[form], name="no suffix")) == [SEEN, SEEN]
    assert not caplog.text


def test_a_parquet_chat_keeps_its_tools():
    row = {"messages": WHOLE["messages"], "tools": json.dumps(WHOLE["tools"])}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), "a.parquet")
    assert documents("a.parquet") == [SEEN]


@pytest.mark.parametrize("field", ["request.messages", "request"])
def test_a_nested_field_is_read_with_its_tools_and_the_rest_is_counted(field, caplog):
    log = lines({"request": REQUEST, "response": REPLY}, name="log")
    assert documents(log, field=field) == [BEFORE_THE_REPLY]
    assert '21 characters are not counted (the field "response": 21)' in caplog.text


def test_a_field_may_index_a_list_or_have_a_dot_in_its_name():
    log = lines({"a.b": "named", "a": {"b": "nested"}, "turns": [{"say": "first"}]})
    assert documents(log, field="a.b") + documents(log, field="turns.0.say") == ["named", "first"]
    with pytest.raises(InputError, match=r"line 1: the record has no text under turns\.1\.say"):
        documents(log, field="turns.1.say")


def test_parts_that_are_not_text_are_counted(caplog):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    other = {"type": "citation", "quote": "Two words"}
    content = [image, *parts("What is it?"), image, {"type": "input_audio"}, other]
    assert documents(lines({"messages": [said("user", content)]})) == ["user: What is it?;"]
    assert "4 in all (image: 2, audio: 1, citation: 1)" in caplog.text
    assert "(parts of other types: 9)" in caplog.text


def test_a_refusal_and_a_tools_data_are_text_and_unknown_fields_are_counted(caplog):
    messages = [
        said("tool", {"high": 12}),
        said("tool", 0),
        said("assistant", None, refusal="No.", plan="Say no", id="m-1"),
    ]
    assert documents(lines({"messages": messages})) == ['tool: {"high":12};tool: 0;assistant: No.;']
    assert "(other fields of messages: 6)" in caplog.text


def test_a_tools_answer_of_zero_is_text_in_every_api():
    part = said("user", [{"type": "tool_result", "content": 0}])
    item = {"type": "function_call_output", "output": False}
    assert documents(lines({"messages": [part, item]})) == ["tool: 0;tool: false;"]


def test_a_batchs_output_counts_its_replies_failures_and_further_choices(caplog):
    choices = [{"message": said("assistant", text)} for text in ("At noon.", "At twelve.")]
    log = lines(
        {"custom_id": "1", "response": {"body": {"choices": choices}}, "error": None},
        {"custom_id": "2", "response": None, "error": {"code": "expired"}},
    )
    assert documents(log) == ["user: ;assistant: At noon.;"]
    for words in ('"response": 10', "failed or has no text: 1", "empty question, 1 in all"):
        assert words in caplog.text


def test_a_completion_is_its_prompt_and_what_followed():
    log = lines(
        {"request": {"prompt": "It was"}, "response": {"choices": [{"text": " late."}]}},
        {"prompt": "It was", "content": " late.", "tokens_predicted": 2},
    )
    assert documents(log) == ["It was late."] * 2


def test_a_calls_arguments_are_joined_from_a_stream():
    pieces = [(0, {"name": "tides", "arguments": '{"po'}), (1, {"name": "book", "arguments": "{}"})]
    chunks = [
        {"choices": [{"delta": {"tool_calls": [{"index": index, "function": function}]}}]}
        for index, function in (*pieces, (0, {"arguments": 'rt": "Hull"}'}))
    ]
    log = lines({"messages": [said("user", "When?")], "response": chunks})
    assert documents(log) == ["user: When?;assistant: tides port=Hullbook;"]


def test_a_table_of_plain_messages_is_text_and_one_with_reasoning_is_a_reply():
    log = lines(said("user", "When?"), LAST)
    assert documents(log) == ["When?", "user: ;assistant: (That is noon.) At noon.;"]


def test_chatgpts_export_reads_as_the_same_exchange(caplog):
    Path("export").mkdir()
    Path("export/conversations.json").write_text(json.dumps([EXPORT, EXPORT]))
    assert documents("export") == [SEEN.partition(";")[2]] * 2 and not caplog.text


@pytest.mark.parametrize(("current", "answer"), [("n2", "At one."), (None, "At six.")])
def test_an_export_follows_its_current_or_else_its_newest_branch(current, answer, caplog):
    picture = {"content_type": "image_asset_pointer", "asset_pointer": "file-service://1"}
    record = exported(
        ("user", {"content_type": "multimodal_text", "parts": [picture, "When?"]}),
        ("assistant", "At one."),
        ("assistant", "At six.", {"parent": "n1"}),
        current_node=current,
    )
    assert documents(lines(record)) == [f"user: When?;assistant: {answer};"]
    assert "(branches that were abandoned: 7)" in caplog.text and "(image: 1)" in caplog.text


def test_an_export_whose_parents_form_a_circle_is_read_once():
    record = exported(("user", "When?", {"parent": "n2"}), ("assistant", "Noon."))
    assert documents(lines(record)) == ["user: When?;assistant: Noon.;"]


@pytest.mark.parametrize("stamp", ["", "0.01.108.737 D ", "\x1b[34m0.01.108.737\x1b[0m D "])
def test_a_servers_log_gives_each_exchange_once_and_counts_its_other_lines(stamp, caplog):
    start, parsed = "srv    load_model: loading model", f"Parsed message: {json.dumps(LAST)}"
    request = f"srv  log_server_r: request:  {json.dumps(REQUEST, indent=1)}"
    response = f"srv  log_server_r: response: {json.dumps(REPLY)}"
    entries = [start, parsed, request, response, request, parsed, request[:50]]
    Path("server.log").write_text("".join(f"{stamp}{entry}\n" for entry in entries))
    assert documents("server.log") == [SEEN, SEEN]
    assert f"the server's own lines: {len(stamp + start) + 1}" in caplog.text
    assert "entries cut off" in caplog.text


def test_a_servers_log_that_is_not_verbose_says_how_to_get_one(caplog):
    Path("server.log").write_text("0.00.001.968 I srv    load_model: loading model\n")
    with pytest.raises(InputError, match="holds no text"):
        documents("server.log")
    assert "Start the server with --verbose" in caplog.text


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"messages": ["Hello"]}, "message 1 has none"),
        ({"messages": [said("assistant", "", tool_calls=[{}])]}, 'a tool call has no "name"'),
        ({"mapping": {"a": {"message": 1}}}, "not that of a ChatGPT export"),
        ({"log": {"messages": []}}, "it has log. Name the text's field with --field, with dots"),
    ],
)
def test_a_malformed_record_is_refused_with_its_line(record, words):
    with pytest.raises(InputError, match=f"line 2: .*{words}"):
        documents(lines(WHOLE, record))


@pytest.mark.parametrize("option", ["--corpus", "--calibrate"])
def test_profile_tells_what_was_dropped_and_stores_no_text(model, option):
    log = lines(*[{"log": REQUEST}] * 9)
    printed = run("profile", model, option, log, "--field", "log.messages", "-o", "p").stderr
    assert printed.count("warning: log.jsonl: the model's chat template leaves out") == 1
    assert "reasoning: 99" in printed and b"Be brief" not in Path("p").read_bytes()
