"""CSV and TSV files, as spreadsheets and scripts write them."""

import csv
import io

import pytest

from jaxresume.errors import Refused
from tests.tokens.test_inputs import read

CELLS = ["plain", "a, b; c\td|e", '"Hello," she said', "two\n\nparagraphs", "  café 猫 🐈"]


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(
    ("name", "delimiter", "encoding"),
    [
        ("a.csv", ",", "utf-8-sig"),
        ("a.CSV", ";", "utf-8"),
        ("a.csv", "|", "utf-8"),
        ("a.tsv", "\t", "utf-8"),
        ("a.txt", "\t", "utf-16"),
    ],
)
def test_a_column_gives_its_cells(tmp_path, logged, name, delimiter, encoding, quoting):
    rows = [["id", "story", "price, in €"], *([7, cell, "1,5"] for cell in CELLS)]
    content = table(rows, delimiter=delimiter, quoting=quoting).encode(encoding)
    assert read(tmp_path, name, content, field="story") == CELLS
    assert not logged


@pytest.mark.parametrize("delimiter", ",;\t")
def test_one_column_has_no_delimiter_to_go_by(tmp_path, delimiter):
    content = table([[cell] for cell in ["text", *CELLS]], delimiter=delimiter)
    assert read(tmp_path, "a.csv", content) == CELLS


@pytest.mark.parametrize(
    "content",
    [
        "sep=;\nid;text\n1;a, b\n2;c\n",
        'Stories,\n,\nid,text\n1,"a, b"\n,\n2,c\n',
        'ID,Text\n1,"a, b"\n2,c\n',
        'Text,text\n1,"a, b"\n2,c\n',
        'id, text\n1, "a, b"\n2, c\n',
        ',text\n0,"a, b"\n1,c\n',
        'text,\n"a, b",\nc,\n',
        'id,text\n1,"a, b",,\n\ufeffid,text\n2,c',
        '"the\nid",text\n1,"a, b"\n2,c\n',
    ],
)
def test_what_surrounds_the_rows_is_no_document(tmp_path, content):
    assert read(tmp_path, "a.csv", content) == ["a, b", "c"]


def test_a_cell_may_be_larger_than_the_csv_modules_limit(tmp_path):
    cell = "a line\n" * 30_000
    assert read(tmp_path, "a.csv", table([["id", "text"], [1, cell]])) == [cell]


def test_a_tsv_file_without_quoting_keeps_its_quotes(tmp_path, logged):
    cells = ['"Open', "next", '"Hello," she said', '"Whole"']
    content = "id\ttext\n" + "".join(f"1\t{cell}\n" for cell in cells)
    assert read(tmp_path, "a.tsv", content) == cells
    assert "quotes are kept as text" in logged[0]


def test_a_short_row_is_read_with_a_warning(tmp_path, logged):
    assert read(tmp_path, "a.csv", "text,note\na,x\nb\nc\n") == ["a", "b", "c"]
    assert ["line 3 is read, but the header has 2" in line for line in logged] == [True]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id;texts\n1;a\n", "no field 'text'.*Did you mean texts"),
        ("id,kind\n1,text\n", "no field 'text'.*id, kind"),
        ("text,text\na,b\n", "several columns named 'text'"),
        ('id,text\n1,"a\nb"\n2,c, d\n', "line 4: the header has 2 cells, and this row has 3"),
        ('id,text\n1,a\n2,"b\n3,c\n', "line 3: a quote in this row is not closed"),
        ("id,text\n1,café\n".encode("cp1252"), "line 2: character 6 .* Save the file as UTF-8"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, content, message):
    with pytest.raises(Refused, match=f"a.csv.*{message}"):
        read(tmp_path, "a.csv", content, field="text")


def test_whole_lines_without_the_column_or_with_document(tmp_path, logged):
    assert read(tmp_path / "a", "a.csv", "id,text\n1,a", document="line") == ["id,text", "1,a"]
    assert not logged
    assert read(tmp_path / "b", "a.csv", "x,y\n1,2") == ["x,y", "1,2"]
    assert "give --field. Its first row has: x, y." in logged[0]
