"""Random edge lists in random dialects, whole and damaged."""

import csv
import gzip
import io
import random
from contextlib import suppress
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import maskgrad as mg
from maskgrad.connections.files import splitting, text
from tests.connections.helpers import listed

NAMES = st.one_of(
    st.sampled_from(["NA", "007", "1.50", "null", "Zoë", "São Paulo", "a, b", "1,5", '5" end']),
    st.text("ABab01 ,;|'\"#-_\t", min_size=1, max_size=6).map(str.strip),
).filter(lambda name: any(map(str.isalnum, name)) and not name.startswith("#"))
# Not three decimals, which may be thousands and rightly raise.
VALUES = st.integers(-(10**6), 10**6).map(lambda hundredths: hundredths / 100)
EDGES = st.dictionaries(st.tuples(NAMES, NAMES), VALUES, min_size=1, max_size=12)
HEADERS = [("source", "target"), ("from", "to"), ("input", "output"), ("pre", "post")]
ENCODINGS = ["utf-8", "utf-8-sig"]


@st.composite
def saved(draw, rows, separator, title=False):
    """The bytes of `rows`, as the csv module and then an editor would leave them."""
    quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    if separator == " " and any("\t" in cell for row in rows for cell in row):
        quoting = csv.QUOTE_ALL
    padding = draw(st.sampled_from(["", " "]))
    lines = ["Table S1: edges", ""][: draw(st.integers(0, 2))] if title else []
    for row in rows:
        cells = []
        for cell in row:
            csv.writer(out := io.StringIO(), delimiter=separator, quoting=quoting).writerow([cell])
            cells.append(out.getvalue().rstrip("\r\n"))
        lines.append((padding + separator + padding).join(cells))
        lines += draw(
            st.sampled_from([[], [], [], [""], ["# a note, of 'sorts'"], [separator * 2]])
        )
    end = draw(st.sampled_from(["\n", "\r\n", "\r"]))
    data = (end.join(lines) + end * draw(st.booleans())).encode(draw(st.sampled_from(ENCODINGS)))
    return gzip.compress(data, mtime=0) if draw(st.booleans()) else data


@st.composite
def tables(draw):
    edges = [(*pair, value) for pair, value in draw(EDGES).items()]
    decimal = draw(st.sampled_from(".,"))
    case = draw(st.sampled_from([str.lower, str.upper, str.title]))
    rows = [[*map(case, draw(st.sampled_from(HEADERS))), case("weight"), "note"]]
    rows += [[a, b, str(value).replace(".", decimal), draw(NAMES)] for a, b, value in edges]
    order = draw(st.permutations(range(draw(st.integers(3, 4)))))
    rows = [[row[column] for column in order] for row in rows]
    index = draw(st.sampled_from(["none", "pandas", "R"]))
    if index != "none":
        numbered = [[str(i + (index == "R")), *row] for i, row in enumerate(rows[1:])]
        rows = [[""] * (index == "pandas") + rows[0], *numbered]
    return draw(saved(rows, draw(st.sampled_from(",;\t| ")), title=True)), edges


@st.composite
def gene_sets(draw):
    members = st.lists(st.from_regex(r"[A-Z][A-Z0-9]{2}", fullmatch=True), min_size=1, unique=True)
    sets = draw(st.dictionaries(NAMES, members, min_size=1, max_size=6))
    rows = [[name, "an id", *genes] for name, genes in sets.items()]
    return draw(saved(rows, "\t")), [(gene, name) for name in sets for gene in sets[name]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


def read_in_chunks(path, data, chunk_bytes, **arguments):
    path.write_bytes(data)
    with mock.patch.object(text, "BLOCK_CHARACTERS", chunk_bytes):
        return mg.Connections.read(path, **arguments)


CHUNKS = st.sampled_from([17, 64, 1 << 18])


@settings(max_examples=250)
@given(tables(), CHUNKS)
def test_tables_read_back(folder, written, chunk_bytes):
    assert listed(read_in_chunks(folder / "e.txt", written[0], chunk_bytes)) == written[1]


@given(gene_sets(), CHUNKS)
def test_gene_sets_read_back(folder, sets, chunk_bytes):
    assert listed(read_in_chunks(folder / "s.gmt", sets[0], chunk_bytes)) == sets[1]


@settings(max_examples=150)
@given(EDGES, st.sampled_from(",;\t| "), st.data())
def test_without_a_header_a_table_reads_back_or_asks(folder, edges, separator, data):
    rows = [[*pair, str(value)] for pair, value in edges.items()]
    content = data.draw(saved(rows, separator))
    expected = [(*pair, value) for pair, value in edges.items()]
    path = folder / "e.txt"
    settled = {"separator": separator, "header": False, "inputs": 0, "outputs": 1}
    assert listed(read_in_chunks(path, content, 64, **settled)) == expected
    with suppress(mg.MaskError):
        assert listed(mg.Connections.read(path)) == expected


@pytest.mark.parametrize("mark", ",;|")
def test_a_separator_inside_the_quotes_of_a_spaced_table_is_not_taken(read, mark):
    content = f'NA "a{mark} b" 0.5'
    with pytest.raises(mg.MaskError, match="separator="):
        read(content)
    assert listed(read(content, separator=" ", header=False)) == [("NA", f"a{mark} b", 0.5)]


CELLS = st.sampled_from(
    ["A", "B", "é", " B", "", "#", '"A"', '"A,B"', '"A B"', '"A""B"', '""', '"', 'A"', "\t", "\xa0"]
)


@settings(max_examples=200)
@given(st.lists(st.tuples(CELLS, CELLS, CELLS)), st.sampled_from(",\t "), CHUNKS)
def test_whole_blocks_split_as_single_lines_do(folder, rows, separator, chunk_bytes):
    def outcome():
        try:
            return listed(read_in_chunks(folder / "e.txt", data, chunk_bytes, duplicates="first"))
        except mg.MaskError as error:
            return str(error)

    data = "".join(separator.join(row) + "\n" for row in [("from", "note", "to"), *rows]).encode()
    with mock.patch.object(splitting.Splitter, "columns", return_value=None):
        expected = outcome()
    assert outcome() == expected


def test_many_names_of_many_lengths_keep_their_identity(folder):
    generator = random.Random(0)
    names = ["é" * generator.randrange(20) + str(number) for number in range(5000)]
    edges = list(dict.fromkeys(tuple(generator.choices(names, k=2)) for _ in range(30_000)))
    data = "".join(f"{a},{b}\n" for a, b in edges).encode()
    assert listed(read_in_chunks(folder / "e.csv", data, 2000)) == edges


MATRIX = b"%%MatrixMarket matrix coordinate real symmetric\n3 3 3\n1 1 1.5\n3 1 -2e1\n3 2 4\n"
WHOLE = st.one_of(
    tables().map(lambda written: ("e.csv", written[0])),
    gene_sets().map(lambda sets: ("s.gmt", sets[0])),
    st.just(("m.mtx", MATRIX)),
)
DAMAGE = st.binary(max_size=3) | st.text('",;\t \r\n#%-.09e', max_size=3).map(str.encode)


@settings(max_examples=300)
@given(WHOLE, st.lists(st.tuples(st.floats(0, 1), st.integers(0, 9), DAMAGE), max_size=4), CHUNKS)
def test_a_damaged_file_raises_nothing_but_mask_error(folder, whole, edits, chunk_bytes):
    name, data = whole
    for place, cut, inserted in edits:
        start = int(place * len(data))
        data = data[:start] + inserted + (data[start + cut :] if cut < 9 else b"")
    try:
        edges = listed(read_in_chunks(folder / name, data, chunk_bytes))
    except mg.MaskError as error:
        assert name in str(error)
    else:
        assert len({edge[:2] for edge in edges}) == len(edges)
