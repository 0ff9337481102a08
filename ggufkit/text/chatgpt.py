"""A conversation of ChatGPT's export, conversations.json.

Its `mapping` is a tree, which branches where a question was edited or an answer made again.
`current_node` is the end of the branch that was on the screen.
"""

from typing import Any

from ggufkit.text.losses import Losses, prose_in
from ggufkit.text.messages import Malformed

Node = dict[str, Any]
_INSTRUCTIONS = ("user_editable_context", "model_editable_context")
_TEXT_KEYS = ("text", "result", "user_profile", "user_instructions", "model_set_context")


def is_export(record: dict[str, Any]) -> bool:
    nodes = record.get("mapping")
    if not isinstance(nodes, dict) or not all(isinstance(node, dict) for node in nodes.values()):
        return False
    return "current_node" in record or any("message" in node for node in nodes.values())


def exported_items(record: dict[str, Any], losses: Losses) -> list[dict[str, Any]]:
    """The current branch as items of the Responses API. It is taken out of the record."""
    nodes: dict[Any, Node] = record.pop("mapping")
    try:
        key, branch = record.get("current_node"), []
        if key not in nodes:
            key = _newest_leaf(nodes)
        while node := nodes.pop(key, None):
            branch.append(node.get("message"))
            key = node.get("parent")
        others = [(node.get("message") or {}).get("content") for node in nodes.values()]
        losses.unread.add("branches that were abandoned", prose_in(others))
        items: list[dict[str, Any]] = []
        calls = 0
        for message in filter(None, reversed(branch)):
            if item := _item(message, losses):
                calls += item["type"] == "function_call"
                linked = calls and item["type"].startswith("function_call")
                items.append({**item, "call_id": f"call{calls:05}"} if linked else item)
        return items
    except (AttributeError, KeyError, TypeError):
        raise Malformed(
            'its "mapping" is not that of a ChatGPT export. Correct or remove the record'
        ) from None


def _newest_leaf(nodes: dict[str, Node]) -> Any:
    parents = {node.get("parent") for node in nodes.values()}
    leaves = [key for key in reversed(nodes) if key not in parents]
    return max(
        leaves, key=lambda key: (nodes[key].get("message") or {}).get("create_time") or 0,
        default=None,
    )  # fmt: skip


def _item(message: dict[str, Any], losses: Losses) -> dict[str, Any] | None:
    role, content = message["author"]["role"], message.get("content") or {}
    kind = content.get("content_type")
    text = _text_taken_from(content, losses)
    losses.unread.add("ChatGPT's own notes", prose_in(content))
    attachments = (message.get("metadata") or {}).get("attachments") or ()
    # An attached image is among the parts too.
    losses.not_text.add("file", sum("image" not in str(f.get("mime_type")) for f in attachments))
    if role == "tool":
        return {"type": "function_call_output", "output": text}
    if not text:
        return None
    if kind == "thoughts":
        return {"type": "reasoning", "content": text}
    if role == "assistant" and (recipient := message.get("recipient") or "all") != "all":
        return {"type": "function_call", "name": recipient, "arguments": text}
    return {"type": "message", "role": "system" if kind in _INSTRUCTIONS else role, "content": text}


def _text_taken_from(content: dict[str, Any], losses: Losses) -> str:
    texts = [content.pop(key, None) for key in _TEXT_KEYS]
    texts += (thought.pop("content", None) for thought in content.get("thoughts") or ())
    for part in filter(None, content.pop("parts", None) or ()):
        if isinstance(part, str) or "text" in part:  # the second is speech, transcribed
            texts.append(part if isinstance(part, str) else part["text"])
        else:
            losses.add_part(str(part.get("content_type")), part)
    return "\n".join(filter(None, texts))
