"""Small samples of prose, docs, code and chat: to calibrate on, to tune on and to judge by.

No document serves two purposes. The chats are questions and answers from the FAQs of Perl and
Python, which the docs therefore leave out.
"""

import json
import re
from pathlib import Path

from oracles import CACHE, corpus

KINDS = (*corpus.DOMAINS, "chat")
_FAQS = {
    "calibration": ("perl/*/pod/perlfaq[1-5].pod", "doc/python3.11/html/_sources/faq/[lw]*"),
    "tuning": ("perl/*/pod/perlfaq[67].pod",),
    "judging": ("perl/*/pod/perlfaq[89].pod", "doc/python3.11/html/_sources/faq/[dgp]*"),
}
_QUESTION = re.compile(r"^=head2 (.+\?)\n|^(.+\?)\n[-=]{4,}\n", re.MULTILINE)
_LONG = 4000  # characters


def spread(items: list, count: int) -> list:
    return [items[i * len(items) // count] for i in range(count)]


def texts(domain: str, purpose: str, count: int) -> list[str]:
    """Stretches that start within a document, as llama-perplexity's windows do."""
    lines = corpus.split(domain)[purpose == "judging"].read_text().splitlines()
    if purpose != "judging":
        lines = lines[purpose == "tuning" :: 2]
    found = (json.loads(line)["text"] for line in lines)
    long = [text for text in found if len(text) > 2 * _LONG and "FAQ" not in text.upper()]
    return [text[text.find(" ", _LONG // 2) :][:_LONG] for text in spread(long, count)]


def chats(purpose: str, count: int, turns: int) -> list[list[dict[str, str]]]:
    corpus.split("docs")
    pairs = []
    for pattern in _FAQS[purpose]:
        for path in sorted((CACHE / "corpus/debian/usr/share").glob(pattern)):
            parts = _QUESTION.split(path.read_text())
            for perl, python, answer in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
                if 300 < len(answer) < 900:
                    pairs.append((("user", perl or python), ("assistant", answer.strip())))
    return [
        [
            {"role": role, "content": content}
            for pair in (pairs * 2)[first : first + turns]
            for role, content in pair
        ]
        for first in spread(list(range(len(pairs))), count)
    ]


def calibration() -> Path:
    """JSON Lines of about 16,000 tokens, a quarter of each kind."""
    path = CACHE / "calibration.jsonl"
    if not path.exists():
        lengths = {"prose": 1400, "docs": 1050, "code": 900}
        kinds = [
            [{"text": text[:length]} for text in texts(domain, "calibration", 12)]
            for domain, length in lengths.items()
        ]
        kinds.append([{"messages": chat} for chat in chats("calibration", 12, turns=2)])
        records = (record for four in zip(*kinds, strict=True) for record in four)
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
