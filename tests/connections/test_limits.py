import gzip
import tracemalloc

import pytest

import maskgrad as mg

MEBIBYTE = 1 << 20
SETS = {"format": "gmt", "inputs": 2, "duplicates": "first", "max_edges": 4_000_000}
TABLE = "from,to\n\nA,B\nC,D\n"


@pytest.mark.parametrize(
    ("content", "name", "limit", "size"),
    [
        (TABLE, "e.csv", "max_edges", 2),
        (TABLE, "e.csv", "max_line_length", 7),
        (TABLE, "e.csv", "max_bytes", len(TABLE)),
        (gzip.compress(TABLE.encode()), "e.csv.gz", "max_bytes", len(TABLE)),
        ("S\tid\tA\tB\n", "s.gmt", "max_edges", 2),
        ("A,B\nC," + "D" * 100_000, "e.csv", "max_line_length", 100_002),
        ('A,B\nC,"' + "D" * 100_000 + '"', "e.csv", "max_line_length", 100_004),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_limit_is_exact_and_adjustable(read, content, name, limit, size):
    assert len(read(content, name, **{limit: size})) == 2
    with pytest.raises(mg.MaskError, match=f"{limit}={size - 1:,}"):
        read(content, name, **{limit: size - 1})


@pytest.mark.parametrize(
    ("start", "repeated", "arguments", "limit"),
    [
        (b"", b"A", {}, "max_line_length"),
        (b'A,B\nC,"', b"x" * 1023 + b"\n", {}, "line 2.*limit.*quote=None"),
        (b"A,B\n", b" " * 63 + b"\n", {"max_bytes": 32 * MEBIBYTE}, "max_bytes"),
        (b"", b"input-7,output7\n", {"max_bytes": 32 * MEBIBYTE}, "max_bytes"),
        (b"", b"input-7,output7\n", {"max_edges": 3_000_000}, "max_edges"),
        (b"", b"input-7,output7\r", {"max_edges": 3_000_000}, "max_edges"),
        (b"", b"S\tid" + b"\tA-LONG-NAME" * 99 + b"\n", SETS, "max_edges"),
    ],
    ids=["line", "quote", "blank", "bytes", "edges", "edges with cr", "members"],
)
def test_a_file_that_unpacks_past_a_limit_is_refused_in_bounded_memory(
    read, start, repeated, arguments, limit
):
    content = gzip.compress(start) + gzip.compress(repeated * (MEBIBYTE // len(repeated))) * 64
    tracemalloc.start()
    try:
        with pytest.raises(mg.MaskError, match=limit):
            read(content, **arguments)
        assert tracemalloc.get_traced_memory()[1] < 20 * MEBIBYTE
    finally:
        tracemalloc.stop()


def test_a_table_wider_than_a_spreadsheet_is_refused(read):
    with pytest.raises(mg.MaskError, match="line 1 has more than 16,384 cells"):
        read("a," * 20_000)


def test_a_large_plain_file_is_refused_unread(tmp_path):
    with open(path := tmp_path / "e.csv", "wb") as file:
        file.truncate(MEBIBYTE)
    with pytest.raises(mg.MaskError, match="max_bytes"):
        mg.Connections.read(path, max_bytes=MEBIBYTE - 1)
