"""Requests as OpenAI's clients send them."""

import json


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(number, name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": f"call{number:05}", "type": "function", "function": function}


def tool(name, description, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


TOOLS = [
    tool(
        "tides",
        "High water at a <port> & its bay.",
        port={"type": "string", "description": "The port's name"},
        days={"type": "integer", "description": "How far ahead"},
    ),
    tool(
        "book",
        "Reserve berths.",
        boats={"type": "array", "items": {"type": "string"}, "description": "Their names"},
        power={"type": "boolean", "description": "With shore power"},
        length={"type": "number", "description": "In metres"},
    ),
]
QUESTION, ANSWER = said("user", "When can I sail from Tromsø?"), said("assistant", "At noon.")
TIDES = call(1, "tides", port="Tromsø", days=2)
BOOK = call(2, "book", boats=["Æsa", 'the "Tern"'], power=True, length=9.5)
HIGH_WATER = said("tool", '{"high": "12:04"}', tool_call_id=TIDES["id"])
BOOKED = said("tool", "Berths 4 and 5 are yours.", tool_call_id=BOOK["id"], name="book")
THANKS, FAREWELL = said("user", "Thanks!\n"), said("assistant", " Fair winds. ")

REQUESTS = {
    "plain": {"messages": [QUESTION, ANSWER, THANKS, FAREWELL]},
    "system": {"messages": [said("system", "You are a pilot."), QUESTION, ANSWER]},
    "developer": {"messages": [said("developer", "You are a pilot."), QUESTION, ANSWER]},
    "parts": {
        "messages": [
            said("user", parts("Here is my chart. ", "Where is the reef?")),
            said("assistant", parts("To the north.")),
        ]
    },
    "reasoning": {
        "messages": [
            QUESTION,
            {**ANSWER, "reasoning_content": "The ebb starts after twelve."},
            THANKS,
            {**FAREWELL, "reasoning_content": "Nothing more is asked."},
        ]
    },
    "call": {
        "tools": TOOLS,
        "messages": [QUESTION, said("assistant", None, tool_calls=[TIDES]), HIGH_WATER, ANSWER],
    },
    "last call": {
        "tools": TOOLS,
        "messages": [QUESTION, said("assistant", None, tool_calls=[BOOK])],
    },
    "agent": {
        "tools": TOOLS,
        "messages": [
            said("developer", "You are a pilot."),
            QUESTION,
            said(
                "assistant", "One moment.", reasoning_content="I need the tables.",
                tool_calls=[TIDES, BOOK],
            ),
            BOOKED,
            HIGH_WATER,
            {**ANSWER, "reasoning_content": "The ebb starts after twelve."},
            THANKS,
        ],
    },
    "no thinking": {
        "messages": [QUESTION, {**ANSWER, "reasoning_content": "The ebb is late."}, THANKS],
        "chat_template_kwargs": {"enable_thinking": False, "preserve_reasoning": False},
    },
    "effort": {"messages": [QUESTION, ANSWER], "reasoning_effort": "high"},
}  # fmt: skip
