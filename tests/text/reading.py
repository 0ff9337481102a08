"""Corpora written to disk, and read back as text."""

import json
from pathlib import Path

import numpy as np

from ggufkit.container.metadata import text
from ggufkit.container.model import open_model
from ggufkit.job import Job
from ggufkit.text.corpus import BREAK, Corpus, read_tokens
from ggufkit.text.tokenizer import Tokenizer
from tests.helpers import FIXTURE

# It prints all that it is given, and takes only strings for content and objects for arguments.
FULL = (
    "{% for t in tools %}T {{ t.function | tojson }};{% endfor %}"
    "{% for m in messages %}{{ m.role }}: "
    "{% if m.reasoning_content %}({{ m.reasoning_content }}) {% endif %}{{ '' + m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}"
    "{% for k, v in c.function.arguments.items() %} {{ k }}={{ v }}{% endfor %}{% endfor %};"
    "{% endfor %}"
)
BARE = "{% for m in messages %}{{ m.role }}: {{ m.content + ';' }}{% endfor %}"


def tokenizer_with(template, **named):
    model = open_model(FIXTURE)
    model.metadata["tokenizer.chat_template"] = text(template)
    for name, source in named.items():
        model.metadata[f"tokenizer.chat_template.{name}"] = text(source)
    return Tokenizer(model)


def lines(*records, name="log.jsonl"):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def documents(path, template=FULL, field=None, job=Job(), **named):
    tokenizer = tokenizer_with(template, **named)
    ids = np.concatenate(list(read_tokens(Corpus((Path(path),), field), tokenizer, job)))
    return [tokenizer.decode(each[1:]) for each in np.split(ids, np.flatnonzero(ids == BREAK))[1:]]
