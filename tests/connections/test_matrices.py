"""Adjacency matrices and undirected edges, against the dense matrix that they came from."""

import gzip
import io

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import maskgrad as mg
from tests.connections.helpers import listed
from tests.connections.test_lookalikes import MATRICES

QUICK = settings(
    max_examples=100,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
WEIGHTS = np.array([[0, 2.5, 0], [0, 0, -1], [0, 4, 0]])
NAMES = ["Zoë", "NA", "A b"]
FRAME = pd.DataFrame(WEIGHTS, NAMES, NAMES)
ABC = ["a", "b", "c"]


def dense(c):
    """Rows are inputs."""
    flat = torch.zeros(c.shape, dtype=torch.float64).flatten()
    flat[c.positions(c.shape, "weight")] = 1 if c.values is None else c.values
    return flat.view(c.shape).T.tolist()


def described(c):
    return c.input_names, c.output_names, dense(c)


@st.composite
def matrices(draw):
    shape = draw(st.integers(2, 5)), draw(st.integers(2, 5))
    entries = draw(st.sampled_from([[0, 1], [0, 0, 1, 2, 3], [0, 0, -0.25, 1.5], [False, True]]))
    generator = np.random.default_rng(draw(st.integers(0, 9999)))
    return generator.choice(entries, (shape[0],) * 2 if draw(st.booleans()) else shape)


@QUICK
@given(
    matrices(),
    st.tuples(st.booleans(), st.booleans()),
    st.sampled_from([",", ";", "\t", " ", "|"]),
    st.sampled_from([None, False, "cell"]),
    st.sampled_from(["", "Wiring\n", "Table S1: the wiring of the whole worm\n\n"]),
)
def test_whatever_pandas_saves_is_read_or_asked_about(read, matrix, labelled, sep, corner, title):
    names = [[f"N{i}" for i in range(size)][::-1] for size in matrix.shape]
    content = title + pd.DataFrame(matrix, *names).to_csv(
        sep=sep,
        index=labelled[0],
        header=labelled[1],
        index_label=corner,
        decimal="," if sep == ";" else ".",
    )
    expected = [n if has else None for n, has in zip(names, labelled, strict=True)]
    try:
        c = read(content, rows="inputs")
    except mg.MaskError as error:
        assert not all(labelled)
        assert "or part of the matrix" in str(error) or "could separate the cells" in str(error)
        c = read(content, rows="inputs", row_names=labelled[0], header=labelled[1], separator=sep)
    assert described(c) == (*expected, matrix.tolist())
    assert (c.values is None) == (matrix.dtype == bool)


@pytest.mark.parametrize("name", MATRICES)
def test_the_refusal_of_a_matrix_names_the_argument_that_reads_it(read, name):
    content = pd.DataFrame(MATRICES[name]).rename(index="N{}".format, columns="N{}".format).to_csv()
    with pytest.raises(mg.MaskError, match=r"rows='inputs'.*rows='outputs'"):
        read(content)
    assert dense(read(content, rows="outputs")) == MATRICES[name].T.tolist()


@pytest.mark.parametrize(
    "content",
    [
        FRAME.to_csv().encode("utf-8-sig"),
        FRAME.to_csv(sep=";", decimal=",", lineterminator="\r\n"),
        gzip.compress(FRAME.to_csv(sep="\t", lineterminator="\r").encode()),
        FRAME.replace(0, np.nan).to_csv(),
        FRAME.to_csv(lineterminator=",\n\n"),
        FRAME.assign(**{"": NAMES}).to_csv(index=False),
        FRAME.assign(notes=["checked", "", "new"]).to_csv(),
        "Table 1, wiring\n" + FRAME.to_csv(sep=" "),
        '"","Zoë","NA","A b"\n"Zoë",0,2.5,0\n"NA",0,0,-1\n"A b",0,4,0\n',  # R's write.csv
        '"Zoë" "NA" "A b"\n"Zoë" 0 2.5 0\n"NA" 0 0 -1\n"A b" 0 4 0\n',  # and write.table.
        ";Wiring;;;\n;;;;\n;;;to;\n;from;Zoë;NA;A b\n;Zoë;;2,5;\n;NA;;;-1\n;;;;\n;A b;;4;\n",
        "sep=;\n;Zoë;NA;A b\n# checked\nZoë;0;2.5;0\nNA;0;0;\u22121\nA b;0;4e0;0",
    ],
    ids=lambda _: "",
)
def test_a_labelled_matrix_as_programs_save_it(read, content):
    assert described(read(content, rows="inputs")) == (NAMES, NAMES, WEIGHTS.tolist())


def saved_by_numpy(**options):
    np.savetxt(file := io.StringIO(), WEIGHTS, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "row_names", "column_names"),
    [
        (saved_by_numpy(), None, None),
        (saved_by_numpy(fmt="%6.2f", header="wiring"), None, None),
        (saved_by_numpy(delimiter=",", header="a,b,c", comments=""), None, ABC),
        ("Wiring\n" + saved_by_numpy(), None, None),
        ("Table 1\n" + saved_by_numpy(), None, None),
        ("Wiring,,\n0,2.5,0,\n,,\n0,0,-1,\n0,4,0,\n", None, None),
        (",2.5,\n,,-1\n,4,\n", None, None),
        (pd.DataFrame(WEIGHTS).to_csv(), ["0", "1", "2"], ["0", "1", "2"]),
        (pd.DataFrame(WEIGHTS).to_csv(sep=" "), ["0", "1", "2"], ["0", "1", "2"]),
        (pd.DataFrame(WEIGHTS, ABC).to_csv(), ABC, ["0", "1", "2"]),
        ("id,7,9,8\n7,0,2.5,0\n9,0,0,-1\n8,0,4,0\n", ["7", "9", "8"], ["7", "9", "8"]),
        ('"a" "b" "c"\n"1" 0 2.5 0\n"2" 0 0 -1\n"3" 0 4 0\n', ["1", "2", "3"], ABC),
    ],
)
def test_a_matrix_with_numbers_or_nothing_for_labels(read, content, row_names, column_names):
    assert described(read(content, rows="inputs")) == (row_names, column_names, WEIGHTS.tolist())


def test_labels_in_a_comment_are_read_when_asked_for(read):
    content = saved_by_numpy(header="a b c")
    with pytest.raises(mg.MaskError, match=r"line 1 may label the columns.*header=True"):
        read(content, rows="inputs")
    assert described(read(content, rows="inputs", header=True)) == (None, ABC, WEIGHTS.tolist())
    assert read(content, rows="inputs", header=False).output_names is None


def test_nodes_without_edges_keep_their_place(read):
    c = read(",a,b,c\na,,,\nb,1,,\nc,,,\n", rows="inputs", values=False)
    assert (c.input_names, c.output_names, listed(c)) == (ABC, ABC, [("b", "a")])
    c = read("a,,,\nb,1,,\nc,,,\n", rows="inputs")
    assert (c.input_names, c.shape) == (ABC, (3, 3))
    assert read("0 0 0\n0 0 0\n", rows="outputs").shape == (2, 3)


def test_zeros_do_not_count_as_edges_against_the_limit(read):
    assert len(read(saved_by_numpy(), rows="inputs", max_edges=3)) == 3


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        ("0,1,2\n0,1,0\n1,0,0\n0,0,1\n", {}, "line 1 may be the labels.*header=True"),
        (",A,B\na,0,1\nb,1,0\n", {}, "'A', differ.*only in case.*header=True"),
        (",p,q,r\na,0,1,x\nb,1,0,\n", {}, "line 2, the value is 'x'"),
        ("0,9,7\n9,0,1\n7,1,0\n", {}, "line 1 may be the labels.*header=True"),
        ("Wiring of worms\n0 1 0\n1 0 0\n0 0 1\n", {}, "skip=1 if it is a title"),
        ("Wiring, by cell\n0,1\n1,1\n", {}, "skip=1 if it is a title"),
        ("0,0,1,0\n1,1,0,0\n2,0,0,1\n", {}, "first column.*row_names=True"),
        ("gene,a,b\n7157,0,1\n672,1,0\n581,1,1\n", {}, "first column.*row_names=True"),
        ("0,1,0\nx,0,0\n0,0,1\n", {}, "first column.*row_names=True"),
        ("a,0,x\nb,1,0\nc,1,1\n", {}, "line 1 may be the labels"),
        ("Wiring, by cell\n\n0,1\n1,1\n", {}, "skip=1 if it is a title"),
        (",a,b\na,0,x\nb,1,0\n", {}, "line 2, the value is 'x'"),
        (",a,b\na,NA,1\nb,1,0\n", {}, "line 2, the value is 'NA'.*holds 0 or nothing"),
        ("nan 1 0\n1 0 0\n0 0 1\n", {}, "line 1, the value is 'nan'"),
        (",a,b\na,0,1\nb,1\n", {}, "line 3 has 1 entries; expected 2"),
        (",a,b\na,0,1\nb,1,0,1\nc,0,0\n", {}, "line 3 has 3 entries; expected 2"),
        (",a,b\na,0,1\nb,1,0\nSource: ours,,\n", {}, "line 4 has 0 entries"),
        (",a,b,c\na,0,1,0\nb,1,0,0\n,a,b,c\n", {}, "line 4, the value is 'a'"),
        (",a,,c\na,0,1,0\nb,1,0,0\n", {}, "line 1"),
        ("1,0\n0,0,1,1\n0,0,1,1\n0,0,1,1\n", {}, "line 1 does not fit"),
        ("1,0,1\n0,0,1,1\n0,0,1,1\n0,0,1,1\n", {}, "line 1"),
        (",a,a\na,0,1\nb,1,0\n", {}, "line 1, column 1.*repeats the label 'a'"),
        (",a,b\na,0,1\n,1,0\n", {}, "line 3, row 1.*has no label"),
        (",a,b\na,0,1\nb,2,0\nTotal,2,1\n", {}, "last row, 'Total', adds up"),
        ("1,1,\n,,\n1,,1\n", {}, "blank cells"),
        (";a;b\na;0;1,250\nb;3;0\n", {}, "decimal="),
        (",a,b\na,0,1\n#b,1,0\n", {}, "line 3 may be a comment"),
        (",a,b\n#a,0,1\nb,1,0\n", {}, "line 2 may be a comment"),
        ("#a,0,1\nb,1,0\nc,1,1\n", {}, "line 1 may be a comment"),
        ("source,target,weight\na,b,1\n", {}, "holds no matrix"),
        ("", {}, "it has no rows"),
        ("0,1\n1,0\n", {"max_edges": 1}, "max_edges=1"),
        ("0,1\n1,0\n", {"rows": "sources"}, "which way"),
        ("0,1\n1,0\n", {"rows": None, "row_names": False}, "which way"),
        ("0,1\n1,0\n", {"inputs": 0}, "no columns to choose"),
        ("0,1\n1,0\n", {"format": "gmt"}, "GMT cannot be read with rows="),
    ],
)
def test_refusals(read, content, arguments, message):
    with pytest.raises(mg.MaskError, match=message):
        read(content, **{"rows": "inputs", **arguments})


def test_matrix_market_takes_the_same_argument(read):
    content = "%%MatrixMarket matrix coordinate real general\n2 3 1\n1 3 5\n"
    assert listed(read(content, rows="inputs")) == [(0, 2, 5)]
    assert listed(read(content, rows="outputs")) == [(2, 0, 5)]


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        np.ndarray.tolist,
        pd.DataFrame,
        lambda matrix: pd.DataFrame(matrix).convert_dtypes(),
        lambda matrix: np.ma.array(np.where(matrix, matrix, np.nan), mask=matrix == 0),
        scipy.sparse.csc_array,
        lambda matrix: torch.tensor(matrix).bfloat16().requires_grad_(),
        lambda matrix: torch.tensor(matrix).to_sparse_csr(),
    ],
)
def test_a_matrix_in_memory(convert):
    matrix = np.pad(WEIGHTS, [(0, 1), (0, 2)])
    c = mg.Connections.from_matrix(convert(matrix), rows="inputs")
    assert listed(c) == [(0, 1, 2.5), (1, 2, -1), (2, 1, 4)] and c.shape == (5, 4)
    assert dense(mg.Connections.from_matrix(convert(matrix), rows="outputs")) == matrix.T.tolist()


def test_a_frame_wires_a_layer_in_its_own_order():
    c = mg.Connections.from_matrix(FRAME, rows="inputs")
    layer = mg.SparseLinear.from_connections(c, bias=False)
    assert layer.input_names == layer.output_names == NAMES
    assert layer(torch.eye(3)).tolist() == WEIGHTS.tolist()
    assert mg.Connections.from_matrix(FRAME != 0, rows="inputs").values is None
    assert mg.Connections.from_matrix(FRAME, rows="inputs", values=False).values is None
    with pytest.raises(mg.MaskError, match="from_matrix"):
        mg.Connections.from_dataframe(FRAME)


def test_a_sparse_matrix_is_never_made_dense():
    size = 10**9
    stored = scipy.sparse.coo_array(([1, 2, 0], ([5, 5, 6], [size - 1] * 3)), shape=(size, size))
    c = mg.Connections.from_matrix(stored, rows="inputs", undirected=True)
    assert listed(c) == [(5, size - 1, 3), (size - 1, 5, 3)] and stored.nnz == 3


@pytest.mark.parametrize(
    ("matrix", "arguments", "message"),
    [
        (WEIGHTS, {"rows": None}, "which way"),
        (WEIGHTS[0], {}, r"shape \(3,\)"),
        (3, {}, r"shape \(\)"),
        (WEIGHTS * 1j, {}, "real numbers"),
        ("wiring.csv", {}, "Connections.read"),
        (FRAME.reset_index(), {}, "set_index"),
        (FRAME.replace(4, np.nan), {}, "nan in row 'A b' and column 'NA'.*fillna"),
        (FRAME.set_axis(["a", "a", "b"]), {}, "matrix.index holds 'a' twice"),
        (pd.crosstab(np.array(ABC), np.array(ABC), margins=True), {}, "'All', adds up"),
        (WEIGHTS, {"undirected": True}, "must agree"),
        (WEIGHTS, {"undirected": "yes"}, "undirected='yes'"),
        (WEIGHTS[:2], {"undirected": True}, "expected a square one"),
        (FRAME.reset_index(drop=True), {"undirected": True}, "Name both ends"),
    ],
)
def test_refusals_in_memory(matrix, arguments, message):
    with pytest.raises(mg.MaskError, match=message):
        mg.Connections.from_matrix(matrix, **{"rows": "inputs", **arguments})


@QUICK
@given(
    st.dictionaries(st.tuples(*[st.integers(0, 3)] * 2), st.integers(1, 2), max_size=8),
    st.sampled_from(["error", "sum", "first"]),
    st.sampled_from([int, "n{}".format]),
)
def test_undirected_edges(numbered, duplicates, name):
    edges = {(name(a), name(b)): value for (a, b), value in numbered.items()}
    found = {}
    for (a, b), value in edges.items():
        for pair in {(a, b), (b, a)}:
            found.setdefault(pair, []).append(value)
    columns = {"inputs": [a for a, _ in edges], "outputs": [b for _, b in edges]}
    options = {"values": list(edges.values()), "duplicates": duplicates, "undirected": True}
    if duplicates == "error" and any(len(set(values)) > 1 for values in found.values()):
        with pytest.raises(mg.MaskError, match="must agree"):
            mg.Connections(**columns, **options)
        return
    c = mg.Connections(**columns, **options)
    expected = [(*pair, sum(v) if duplicates == "sum" else v[0]) for pair, v in found.items()]
    assert sorted(listed(c)) == sorted(expected)
    assert [edge[:2] for edge in listed(c)[: len(edges)]] == list(edges)
    assert c.input_names == c.output_names and c.shape[0] == c.shape[1]


def test_every_source_can_be_undirected(read):
    upper = pd.DataFrame([[1, 2, 0], [0, 0, 3], [0, 0, 0]], ABC, ABC)
    full = upper + np.triu(upper, 1).T
    table = "source,target,weight\na,a,1\nb,a,2\nb,c,3\n"
    for c in [
        read(table, undirected=True),
        read(upper.to_csv(), rows="outputs", undirected=True),
        read(full.to_csv(), rows="inputs", undirected=True),
        mg.Connections.from_matrix(upper[::-1], rows="inputs", undirected=True),
        mg.Connections.from_dataframe(pd.read_csv(io.StringIO(table)), undirected=True),
    ]:
        assert described(c) == (ABC, ABC, full.to_numpy().tolist())
