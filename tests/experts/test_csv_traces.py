import io
from pathlib import Path

import pytest

from ggufkit.experts.traces import csv_records
from tests.helpers import csv_trace, moe_model, refusal, run, skewed_picks

FORMS = {
    "semicolons": "1200;0;3;4\n1201;1;5;6\n",
    "tabs": "pos\tlayer\tid\tid\n1200\t0\t3\t4\n1201\t1\t5\t6\n",
    "spaces": "  1200  0  3  4\n  1201  1  5  6\n",
    "a spaced header": "Pos , Layer , Expert 1 , Expert 2\n1200, 0, 3, 4\n1201, 1, 5, 6\n",
    "a header as a comment": "# run 7\n# position,layer,ids\n1200,0,3,4\n# pause\n1201,1,5,6\n",
    "a title and empty rows": "sep=;\nMy trace;;;\n;;;\npos;layer;a;b\n1200;0;3;4\n\n1201;1;5;6\n",
    "thousands": '"1,200",0,3,4\n"1,201",1,5,6\n',
    "an index and floats": ",pos,layer,e0,e1,e2\n0,1200,0,3.0,4.0,\n1,1201,1,5.0,6.0,NaN\n",
    "exponents": "1.200e+03 0.000e+00 3.000e+00 4.000e+00\n1.201E+03 1 5 6\n",
    "decimal commas": "1.200;0;3,0;4,0\n1.201;1;5,0;6,0\n",
    "another order": "id1,id2,layer,token\n3,4,0,1200\n5,6,1,1201\n",
    "a list in a cell": 'pos,layer,experts\n1200,0,"[3, 4]"\n1201,1,"5,6"\n',
    "rows in quotes": '"1200,0,3,4"\n"1201,1,5,6"\n',
    "two files joined": "pos,layer,ids\n1200,0,3,4,\npos,layer,ids\n1201,1,5,6,\n",
}


def read(text):
    return list(csv_records(io.StringIO(text), "t.csv"))


@pytest.mark.parametrize("form", FORMS)
def test_a_trace_reads_alike_however_it_was_saved(form, caplog):
    assert read(FORMS[form]) == [(0, (3, 4)), (1, (5, 6))] and not caplog.text


def test_a_column_that_holds_no_experts_is_named_and_left_out(caplog):
    assert read("id,pos,layer,expert,weight,batch\n9,0,1,5,0.5,2\n") == [(1, (5,))]
    assert "not read as experts: id, weight, batch" in caplog.text


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("a,b,c\n0,1,2\n", 1),
        ("0,1,2\n#N/A,1,2\n", 2),
        ("0,1,2\n0,1,0.5\n", 2),
        ("0;1;2\n0;1;2,5\n", 2),
        ("0,1,2\nTotal,1,2\n", 2),
        ("Dear diary\n", 1),
    ],
)
def test_a_row_that_is_not_understood_is_refused_by_its_line(text, line):
    with pytest.raises(ValueError, match=f"line {line} is not pos,layer"):
        read(text)


def test_a_spreadsheets_trace_gives_the_profile_of_the_plain_one():
    plain = csv_trace(skewed_picks())
    saved = plain.with_name("saved.csv")
    saved.write_text(plain.read_text().replace(",", "; "), "utf-16", newline="\r\n")
    for trace in (plain, saved):
        run("profile", moe_model(), "--trace", trace, "-o", trace.stem)
    assert plain.with_suffix("").read_bytes() == saved.with_suffix("").read_bytes()


def test_a_trace_with_a_title_of_doubtful_encoding_is_read_once_that_is_named():
    model = moe_model("moe.gguf")
    Path("t.csv").write_bytes(b"# caf\xe9\npos,layer,ids\n0,0,1,2\n")
    words = ("profile", model, "--trace", "t.csv", "-o", "p")
    assert "t.csv: the byte at offset 5 " in refusal(*words)
    run(*words, "--encoding", "cp1252")
