"""Workbooks, Parquet files and zip archives give the edges that the same table gives as text."""

import gzip
import io
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

import maskgrad as mg
from tests.connections.helpers import listed

EDGES = [("TP53", "MDM2", 0.1), ("007", "Zoë", -1.125), ("NA", "1E5", 3.0)]
HEADER = ("source", "target", "weight")
FRAME = pd.DataFrame(EDGES, columns=HEADER)
CSV = FRAME.to_csv(index=False)
MATRIX = pd.DataFrame([[0, 2.5, 0], [0, 0, -1]], ["a", "007"], ["x", "NA", "z"])
CELLS = [("a", "NA", 2.5), ("007", "z", -1.0)]


def workbook(change=None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    if change:
        change(book)
    book.save(file := io.BytesIO())
    return file.getvalue()


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def with_sheet_text(content, old, new):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    sheet = members["xl/worksheets/sheet1.xml"]
    assert old in sheet
    return zipped({**members, "xl/worksheets/sheet1.xml": sheet.replace(old, new)})


def excel(frame, **options):
    frame.to_excel(file := io.BytesIO(), **options)
    return file.getvalue()


def hide_old(book):
    book["old"].sheet_state = "hidden"


BOOK = workbook(S1=[HEADER, *EDGES])
SAME_EDGES = {
    "workbook": BOOK,
    "no header": workbook(S1=EDGES),
    "index and margins": excel(FRAME, startrow=3, startcol=2),
    "title and empty rows": workbook(S1=[["Table S1"], [], HEADER, EDGES[0], [], *EDGES[1:]]),
    "numbers as text": workbook(S1=[HEADER, *([a, f" {b}", f"{v} "] for a, b, v in EDGES)]),
    "other sheets": workbook(
        hide_old, notes=[["Made by hand"]], old=[HEADER, EDGES[0]], S1=[HEADER, *EDGES], empty=[]
    ),
    "a wrong size": with_sheet_text(BOOK, b'ref="A1:C4"', b'ref="A1:B2"'),
    "a formula": with_sheet_text(BOOK, b"<v>3</v>", b"<f>1+2</f><v>3</v>"),
    "parquet": FRAME.to_parquet(),
    "parquet with an index": FRAME.set_axis([5, 3, 9]).to_parquet(row_group_size=2),
    "parquet of categories": FRAME.astype({"source": "category"}).to_parquet(),
    "zip": zipped({"data/": "", "data/e.csv": CSV, "__MACOSX/._e.csv": "x", "README.md": "x"}),
    "zip of gzip": zipped({"e.csv.gz": gzip.compress(CSV.encode())}),
    "zip of a workbook": zipped({"e.xlsx": BOOK}),
    "zip of parquet": zipped({"e.parquet": FRAME.to_parquet()}),
}


@pytest.mark.parametrize("form", SAME_EDGES)
def test_saved_forms_give_the_same_edges(read, form):
    assert listed(read(SAME_EDGES[form], "edges.dat")) == EDGES


@pytest.mark.parametrize(
    "content",
    [excel(MATRIX), excel(MATRIX.replace(0, np.nan), startrow=2, startcol=1), MATRIX.to_parquet()],
    ids=["workbook", "blanks and margins", "parquet"],
)
def test_a_matrix(read, content):
    c = read(content, rows="inputs")
    assert (listed(c), c.output_names) == (CELLS, ["x", "NA", "z"])


@pytest.mark.parametrize(
    "content",
    [
        workbook(first=[HEADER, EDGES[0]], second=[HEADER, *EDGES]),
        zipped({"first": "from,to\nA,B\n", "second": CSV}),
    ],
    ids=["workbook", "zip"],
)
def test_one_of_several_tables_must_be_chosen(read, content):
    for sheet in (None, "third", 2):
        with pytest.raises(mg.MaskError, match=r"\['first', 'second'\].*sheet='first'"):
            read(content, sheet=sheet)
    for sheet in ("second", 1, -1):
        assert listed(read(content, sheet=sheet)) == EDGES


def test_numbers_as_names_read_as_they_are_shown(read):
    def pad(book):
        book["S1"]["A3"].number_format = "000"

    content = workbook(pad, S1=[HEADER[:2], (7157, 672.0), (7, 1.5)])
    assert listed(read(content)) == [("7157", "672"), ("007", "1.5")]
    frame = pd.DataFrame({"from": [7157], "to": [672], "weight": np.float32([0.1])})
    assert listed(read(frame.to_parquet())) == [("7157", "672", float(np.float32(0.1)))]


def test_a_zipped_gmt_is_known_by_its_own_name(read):
    assert listed(read(zipped({"sets.gmt": "S\tid\tA\tB\n"}), "x.zip")) == [("A", "S"), ("B", "S")]


FAULTS = {
    "a bad row": (workbook(S1=[["Title"], [], HEADER, EDGES[0], ("A", "B", "x")]), {}, "line 5"),
    "a formula never computed": (
        workbook(S1=[(None, "a", "b"), ("a", 0, 1), ("b", "=1+1", 0)]),
        {"rows": "inputs"},
        r"line 3, the value is '=1\+1'",
    ),
    "damaged xml": (with_sheet_text(BOOK, b"</sheetData>", b""), {}, "damaged"),
    "a workbook cut short": (BOOK[:-99], {}, "damaged or cut short"),
    "opendocument": (zipped({"mimetype": "x", "content.xml": "x"}), {}, "Save it as .xlsx"),
    "old excel": (b"\xd0\xcf\x11\xe0" + bytes(99), {}, "save it as .xlsx"),
    "a zip of notes": (zipped({"README": "x"}), {}, "no table"),
    "parquet cut short": (FRAME.to_parquet()[:-9], {}, "Parquet"),
    "a null name": (FRAME.replace("007", None).to_parquet(), {}, "line 3.*no input"),
    "a null value": (FRAME.replace(3, np.nan).to_parquet(), {}, "line 4.*finite"),
    "a large workbook": (BOOK, {"max_bytes": len(BOOK)}, "max_bytes"),
    "a long workbook": (BOOK, {"max_edges": 2}, "max_edges"),
    "a large zip": (zipped({"e.csv": CSV * 999}), {"max_bytes": 9999}, "max_bytes"),
    "long parquet": (FRAME.to_parquet(), {"max_edges": 2}, "max_edges"),
}


@pytest.mark.parametrize("case", FAULTS)
def test_faults(read, case):
    content, arguments, message = FAULTS[case]
    with pytest.raises(mg.MaskError, match=message):
        read(content, **arguments)


def test_a_workbook_names_the_extra_that_it_needs(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ImportError, match=r"maskgrad\[excel\]"):
        read(BOOK)
