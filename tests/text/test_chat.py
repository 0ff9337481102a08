import pytest

from ggufkit.errors import InputError
from ggufkit.text.chat import ChatTemplate
from ggufkit.text.messages import Conversation
from ggufkit.text.omissions import Omissions
from tests.text.conversations import call, parts, said, tool
from tests.text.logs import WHOLE
from tests.text.reading import BARE, FULL, documents, lines, tokenizer_with

pytestmark = pytest.mark.usefixtures("unconfined")

ASKED = said("user", "When?")
ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}" + BARE
)


def laid_out(template, *messages, **request):
    (text,) = documents(lines({"messages": messages, **request}), template)
    return text


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{% generation %}{% set a = 'x' %}{% endgeneration %}{{ a }}", "x"),
        ("x{{ none }}{{ 'a' + none + missing ~ none }}", "xa"),
        ("x{{ missing.deeper.still }}", "x"),
        ("{% set a = [] %}{% set _ = a.append('x') %}{{ a }}", "x"),
        ("{{ '<' + ('&' | safe) }}", "<&"),
        ("{{ {'é': '<'} | tojson }}{{ [1] | map('string') | tojson }}", '{"é": "<"}["1"]'),
        ("{{ [\"it's\", 'a\\nb'] | string }}", "[\"it's\", 'a\nb']"),
        ("{{ strftime_now('%Y') }} {{ date_string }}", "2025 01 Jan 2025"),
    ],
)
def test_a_template_runs_in_llama_cpps_dialect(source, text):
    assert laid_out(source, ASKED) == text


def test_arguments_are_an_object_or_a_string_as_the_template_wants():
    turn = said("assistant", None, tool_calls=[call(1, "tides", port="Hull")])
    each = "{%% for m in messages %%}{%% for c in m.tool_calls %%}%s{%% endfor %%}{%% endfor %%}"
    for source in ("{{ c.function.arguments | tojson }}", "{{ '' + c.function.arguments }}"):
        assert laid_out(each % source, ASKED, turn) == '{"port": "Hull"}'


def test_arguments_that_were_cut_off_are_kept():
    cut = {"function": {"name": "tides", "arguments": '{"port": "Hu'}}
    turn = said("assistant", None, tool_calls=[cut])
    assert laid_out(FULL, ASKED, turn).endswith('tides input={"port": "Hu;')


def test_parts_stay_parts_only_for_a_template_that_reads_them():
    typed = "{% for m in messages %}{% for p in m.content %}<{{ p.text }}>{% endfor %}{% endfor %}"
    messages = said("user", parts("a", "b")), said("assistant", "c")
    assert laid_out(typed, *messages) == "<a><b><c>"
    assert laid_out(BARE, *messages) == "user: a\nb;assistant: c;"


def test_instructions_join_the_question_where_there_is_no_system_role(caplog):
    assert laid_out(ALTERNATING, said("developer", "Be brief."), ASKED) == "user: Be brief.\nWhen?;"
    assert not caplog.text


def test_a_request_sets_the_templates_variables():
    source = "{{ enable_thinking }} {{ reasoning_effort }} {{ preserve_thinking }}"
    assert laid_out(source, ASKED, reasoning_effort="low") == "True low True"
    given = {"enable_thinking": False, "preserve_reasoning": False}
    assert laid_out(f"{FULL}{source}", ASKED, chat_template_kwargs=given).endswith("False  False")


def test_a_request_with_tools_takes_the_models_template_for_them():
    log = lines({"messages": [ASKED]}, {"messages": [ASKED], "tools": [tool("tides", "High.")]})
    assert documents(log, BARE, tool_use="Tools") == ["user: When?;", "Tools"]
    assert documents(log, BARE, tool_use="{% broken") == ["user: When?;"] * 2


def test_what_a_template_leaves_out_is_counted_by_kind(caplog):
    documents(lines(WHOLE, WHOLE), BARE)
    (warning,) = caplog.messages
    assert warning.startswith("log.jsonl: the model's chat template leaves out")
    assert f"reasoning: {2 * len('Look it up.That is noon.')}" in warning
    assert f"tool calls: {2 * len('tides' + '{-port-:-Hull-}')}" in warning
    assert "tool definitions" in warning and "messages" not in warning


def test_a_dropped_text_is_counted_though_the_same_words_are_printed_elsewhere(caplog):
    laid_out(BARE, ASKED, said("assistant", "When?", reasoning_content="When?"))
    assert "leaves out 5 characters (reasoning: 5)" in caplog.text


def test_text_that_a_template_cuts_off_a_message_is_counted(caplog):
    source = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"
    assert laid_out(source, ASKED, said("assistant", "Hmm, noon</think>Noon")) == "When?Noon"
    assert "(messages: 9)" in caplog.text


def test_text_that_is_only_trimmed_or_escaped_is_not_counted_as_dropped(caplog):
    source = "{% for m in messages %}{{ m.content | trim | upper | tojson }}{% endfor %}"
    assert laid_out(source, said("user", ' a "b"\nc ')) == r'"A \"B\"\nC"' and not caplog.text


def test_parallel_calls_take_turns_for_a_template_that_allows_one(caplog):
    single = (
        "{% for m in messages if m.tool_calls | length > 1 %}{{ raise_exception('One call') }}"
        "{% endfor %}"
    )
    one, two = call(1, "tides", port="Hull"), call(2, "book", boat="Tern")
    results = [
        said("tool", each["function"]["name"], tool_call_id=each["id"]) for each in (two, one)
    ]
    assert laid_out(
        single + FULL, ASKED, said("assistant", "", tool_calls=[one, two]), *results
    ) == (
        "user: When?;assistant: book boat=Tern;tool: book;assistant: tides port=Hull;tool: tides;"
    )
    (warning,) = caplog.messages
    assert "1 conversation only in a simpler form" in warning and "line 1 (One call)" in warning


def test_a_template_with_no_tools_gets_their_results_and_the_calls_are_counted(caplog):
    assert documents(lines(WHOLE), ALTERNATING) == [
        "user: Be brief.\nWhen?;assistant: ;user: 12:04;assistant: At noon.;"
    ]
    assert "tool calls: 20" in caplog.text


def test_a_conversation_that_is_rejected_in_every_form_is_skipped_and_counted(caplog):
    picky = "{% if 'rum' in messages[0].content %}{{ raise_exception('No rum') }}{% endif %}" + BARE
    rum = {"messages": [said("user", "More rum")]}
    assert documents(lines({"messages": [ASKED]}, rum), picky) == ["user: When?;"]
    assert "skipped 1 conversation" in caplog.text and "(messages: 8)" in caplog.text
    with pytest.raises(InputError, match=r"rejects every conversation.*line 1 \(No rum\)"):
        documents(lines(rum), picky)


def test_a_template_that_cannot_be_parsed_is_refused():
    with pytest.raises(InputError, match="cannot be read"):
        laid_out("{% for", ASKED)


def test_one_conversation_can_be_rendered_by_itself():
    template = ChatTemplate(tokenizer_with(BARE))
    assert template.apply(Conversation([ASKED]), "here", Omissions()) == b"user: When?;"
