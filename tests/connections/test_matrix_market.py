import gzip
import io
import subprocess
import sys

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import maskgrad as mg
from tests.connections.helpers import listed

BANNER = "%%MatrixMarket matrix coordinate real general\n"
MATRIX = BANNER + "% a comment\n3 4 2\n1 2 0.5\n3 1 -2\n"
EDGES = [(1, 0, 0.5), (0, 2, -2.0)]


@pytest.mark.parametrize(
    "content",
    [
        MATRIX,
        gzip.compress(MATRIX.encode()),
        MATRIX.encode("utf-8-sig"),
        MATRIX.replace("\n", " \r"),
        MATRIX.replace("\n", "\n\n").replace(" ", "\t").rstrip(),
        MATRIX.replace("0.5", "+.5E+0\n% more").upper(),
        MATRIX[1:],
        MATRIX.replace("%%", "%% "),
        MATRIX.replace("real", "double"),
    ],
)
def test_saved_forms_give_the_same_edges(read, content):
    connections = read(content, "any.txt")
    assert (listed(connections), connections.shape) == (EDGES, (3, 4))


@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric"])
@pytest.mark.parametrize("store", [np.array, scipy.sparse.coo_array])
def test_what_scipy_writes(read, symmetry, store):
    dense = np.random.default_rng(0).integers(-1, 2, (5, 5))
    dense = {"general": dense, "symmetric": dense + dense.T}.get(symmetry, dense - dense.T)
    scipy.io.mmwrite(file := io.BytesIO(), store(dense), symmetry=symmetry)
    expected = sorted((j, i, dense[i, j]) for i, j in np.argwhere(dense))
    assert sorted(listed(read(file.getvalue(), "m.mtx"))) == expected


@pytest.mark.parametrize("store", [np.array, scipy.sparse.coo_array])
@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
def test_unsigned_integers(read, store, dtype):
    scipy.io.mmwrite(file := io.BytesIO(), store(np.array([[0, 3, 0], [2**32 - 1, 0, 0]], dtype)))
    assert sorted(listed(read(file.getvalue(), "m.mtx"))) == [(0, 1, 2**32 - 1), (1, 0, 3)]


def test_patterns_and_direction(read):
    content = BANNER.replace("real", "pattern") + "3 4 1\n1 2\n"
    assert listed(read(content, "m.mtx")) == [(1, 0)]
    flipped = read(content, "m.mtx", inputs=0, outputs=1)
    assert (listed(flipped), flipped.shape) == ([(0, 1)], (4, 3))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "banner"),
        (BANNER, "cut short"),
        (MATRIX.replace("real", "complex"), "line 1.*banner"),
        (MATRIX.replace("real", "unsigned-integer").replace("0.5", "5"), "line 5"),
        (MATRIX.replace("general", "symmetric"), "line 3"),
        (MATRIX.replace("0.5", "0,5"), "line 4.*decimal point"),
        (MATRIX.replace("0.5", "0.5 7"), "line 4"),
        (MATRIX.replace("0.5", "1e999"), "line 4"),
        (MATRIX.replace("3 1 -2", "4 1 -2"), "line 5"),
        (MATRIX.replace("3 1 -2", "0 1 -2"), "line 5"),
        (MATRIX.replace("3 1 -2", "1 2 -2"), "line 4 and line 5.*duplicates="),
        (MATRIX.replace("3 4 2", "3 4 99999999"), "99,999,999 entries, but 2"),
        (MATRIX.replace("3 4 2", "3 4 99999999999"), "max_edges"),
        (MATRIX + "2 2 1\n", "but more"),
        (BANNER.replace("general", "symmetric") + "2 2 3\n1 1 1\n2 1 1\n1 2 1\n", "4 and line 5"),
    ],
)
def test_faults(read, content, message):
    with pytest.raises(mg.MaskError, match=message):
        read(content, "m.mtx")


def test_only_matrix_market_and_workbooks_need_an_optional_package(tmp_path):
    (tmp_path / "e.csv").write_text("from,to\nA,B\n")
    (tmp_path / "s.gmt").write_text("S\tid\tA\tB\n")
    (tmp_path / "m.mtx").write_text(MATRIX)
    script = f"""
import os, sys

class Uninstalled:
    def find_spec(name, *_):
        if name in ("pandas", "scipy", "networkx", "openpyxl", "numba"):
            raise ModuleNotFoundError(name)

import torch
sys.meta_path.insert(0, Uninstalled)
import maskgrad as mg
os.chdir({str(tmp_path)!r})
print(len(mg.Connections.read("e.csv")), len(mg.Connections.read("s.gmt")))
mg.Connections.read("m.mtx")
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout == "1 2\n"
    assert "ImportError" in run.stderr and "maskgrad[scipy]" in run.stderr
