import json

import pyarrow.parquet
import pytest

from tests.helpers import put
from tests.text.reading import BARE, documents, lines

pytestmark = pytest.mark.usefixtures("unconfined")

ALPACA = {"instruction": "Add them.", "input": "2 and 3", "output": "It is 5."}
WHOLE = "user: Add them.\n\n2 and 3;assistant: It is 5.;"


@pytest.mark.parametrize(
    ("record", "text"),
    [
        (ALPACA, WHOLE),
        (ALPACA | {"model": "teacher"}, WHOLE),
        (ALPACA | {"input": ""}, "user: Add them.;assistant: It is 5.;"),
        (ALPACA | {"input": None}, "user: Add them.;assistant: It is 5.;"),
        (
            ALPACA | {"system": "Be brief.", "history": [["Hi", "Hello"]]},
            f"system: Be brief.;user: Hi;assistant: Hello;{WHOLE}",
        ),
        ({"instruction": "Add them.", "context": "2 and 3", "response": "It is 5."}, WHOLE),
        (
            {"system_prompt": "Be brief.", "question": "Why?", "response": "So."},
            "system: Be brief.;user: Why?;assistant: So.;",
        ),
        ({"question": "Why?", "answer": "So."}, "user: Why?;assistant: So.;"),
        ({"input": "Why?", "output": "So."}, "user: Why?;assistant: So.;"),
        ({"prompt": "Two and two are", "completion": " four."}, "Two and two are four."),
    ],
    ids=range(10),
)
def test_a_record_of_an_instruction_set_reaches_the_model_whole(record, text, caplog):
    assert documents(lines(record), BARE) == [text] and not caplog.text


def test_instruction_sets_are_known_in_a_folder_and_in_parquet():
    put("set/alpaca_data.json", json.dumps([ALPACA], indent=4))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([ALPACA]), "set/train.parquet")
    assert documents("set", BARE) == [WHOLE] * 2
