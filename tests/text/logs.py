"""One exchange, as each kind of client and server logs it."""

import json

from tests.text.conversations import parts, said, tool

TIDES = tool("tides", "High water.", port={"type": "string"})
ARGUMENTS = '{"port":"Hull"}'
CALL = {"id": "c1", "type": "function", "function": {"name": "tides", "arguments": ARGUMENTS}}
SO_FAR = [
    said("system", "Be brief."),
    said("user", "When?"),
    said("assistant", None, reasoning_content="Look it up.", tool_calls=[CALL]),
    said("tool", "12:04", tool_call_id="c1"),
]
LAST = said("assistant", "At noon.", reasoning_content="That is noon.")
REQUEST = {"model": "m", "messages": SO_FAR, "tools": [TIDES]}
REPLY = {"id": "r", "object": "chat.completion", "choices": [{"index": 0, "message": LAST}]}
WHOLE = {"messages": [*SO_FAR, LAST], "tools": [TIDES]}
CHUNKS = [
    {"id": "r", "object": "chat.completion.chunk", "choices": [{"index": 0, "delta": delta}]}
    for delta in (
        {"role": "assistant", "content": None},
        {"reasoning_content": "That is"},
        {"reasoning_content": " noon."},
        {"role": "assistant", "content": "At no"},
        {"content": "on."},
        {},
    )
]
EVENTS = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in CHUNKS) + "data: [DONE]\n\n"

RESPONSES_API = {
    "request": {
        "instructions": "Be brief.",
        "tools": [{"type": "function", **TIDES["function"]}],
        "input": [
            said("user", [{"type": "input_text", "text": "When?"}]),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look it up."}]},
            {"type": "function_call", "call_id": "c1", "name": "tides", "arguments": ARGUMENTS},
            {"type": "function_call_output", "call_id": "c1", "output": "12:04"},
        ],
    },
    "response": {
        "object": "response",
        "output": [
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "That is noon."}]},
            said("assistant", [{"type": "output_text", "text": "At noon."}], type="message"),
        ],
    },
}
MESSAGES_API = {
    "request": {
        "system": parts("Be brief."),
        "tools": [{"name": "tides", "description": "High water.",
                   "input_schema": TIDES["function"]["parameters"]}],
        "messages": [
            said("user", "When?"),
            said("assistant", [
                {"type": "thinking", "thinking": "Look it up."},
                {"type": "tool_use", "id": "c1", "name": "tides", "input": {"port": "Hull"}},
            ]),
            said("user", [{"type": "tool_result", "tool_use_id": "c1", "content": "12:04"}]),
        ],
    },
    "response": said(
        "assistant", [{"type": "thinking", "thinking": "That is noon."}, *parts("At noon.")],
        type="message",
    ),
}  # fmt: skip
FUNCTIONS_API = {
    "functions": [TIDES["function"]],
    "messages": [
        said("Developer", "Be brief."),
        said("user", "When?"),
        said("assistant", None, reasoning="Look it up.", function_call=CALL["function"]),
        said("function", "12:04", name="tides"),
        said("assistant", "At noon.", thinking="That is noon."),
    ],
}

LOGS = {
    "a data set": [WHOLE],
    "a pair": [{"id": "a-1", "request": REQUEST, "response": REPLY}],
    "bodies": [{"request": {"body": REQUEST}, "response": {"status_code": 200, "body": REPLY}}],
    "bodies as strings": [{"request": json.dumps(REQUEST), "response": json.dumps(REPLY)}],
    "a reply beside the messages": [{**REQUEST, "response": REPLY}],
    "a line each": [REQUEST, REPLY],
    "a batch, joined": [{"url": "/v1/chat/completions", "body": REQUEST},
                        {"response": {"body": REPLY}, "error": None}],
    "events": [{"request": REQUEST, "response": EVENTS}],
    "a list of chunks": [{"request": REQUEST, "response": CHUNKS}],
    "a chunk a line": [REQUEST, *CHUNKS],
    "columns of JSON": [{key: json.dumps(value) for key, value in WHOLE.items()}],
    "the Responses API": [RESPONSES_API],
    "the Messages API": [MESSAGES_API],
    "functions": [FUNCTIONS_API],
}  # fmt: skip


def exported(*messages, **more):
    """A conversation of ChatGPT's export. Each message is a role, a content and other fields."""
    mapping = {"n0": {"id": "n0", "message": None, "parent": None}}
    for i, (role, content, *rest) in enumerate(messages, 1):
        if isinstance(content, str):
            content = {"content_type": "text", "parts": [content]}
        message = {"author": {"role": role}, "content": content, "recipient": "all"}
        message |= {"create_time": i, **dict(*rest)}
        mapping[f"n{i}"] = {"message": message, "parent": message.pop("parent", f"n{i - 1}")}
    return {"title": "Tides", "mapping": mapping, "current_node": f"n{len(messages)}", **more}


def _thoughts(text):
    return {"content_type": "thoughts", "thoughts": [{"summary": "", "content": text}]}


EXPORT = exported(
    ("system", ""),
    ("user", {"content_type": "user_editable_context", "user_instructions": "Be brief."}),
    ("user", "When?"),
    ("assistant", _thoughts("Look it up.")),
    ("assistant", {"content_type": "code", "text": ARGUMENTS}, {"recipient": "tides"}),
    ("tool", {"content_type": "execution_output", "text": "12:04"}),
    ("assistant", _thoughts("That is noon.")),
    ("assistant", "At noon."),
)
