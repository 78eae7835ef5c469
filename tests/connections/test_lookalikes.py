"""Ordinary files that are not plain lists of edges are read rightly, or say what they are."""

import gzip
import io

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import maskgrad as mg
from tests.connections.helpers import listed

PAIRS = [("A", "B"), ("C", "B")]
WHOLE = [("A", "B", 9001.0), ("C", "B", 9002.0)]


def under(comment, separator):
    return f"{comment}\n" + "A B 9001\nC B 9002\n".replace(" ", separator)


@pytest.mark.parametrize(
    ("comment", "separator"),
    [
        ("#node1\tnode2\tnode1_id", "\t"),
        ("#kinase,substrate,PubMedID", ","),
        ("% user;item;Timestamp", ";"),
        ("# u v ts", " "),
        ("# gene1 gene2 date", "\t"),
        ("## Columns: src dst unixts", " "),
        ("# user item timestamp\n# exported on Monday\n# ----", " "),
    ],
)
def test_ids_and_timestamps_under_a_commented_header_are_no_values(read, comment, separator):
    content = under(comment, separator)
    assert listed(read(content)) == PAIRS
    assert listed(read(content, inputs=0, outputs=1)) == PAIRS
    assert listed(read(content, values=False)) == PAIRS
    assert listed(read(content, values=2)) == WHOLE
    assert listed(read(f"Table S1\n\n{content}", values=False)) == PAIRS


@pytest.mark.parametrize("comment", ["#a\tb\ttaxon", "# caller callee year"])
def test_whole_numbers_under_a_doubtful_label_are_asked_about(read, comment):
    with pytest.raises(mg.MaskError, match=r"line 1.*values=2.*values=False"):
        read(under(comment, "\t"))
    assert listed(read(under(comment, "\t"), values=2)) == WHOLE
    assert listed(read(under(comment, "\t"), values=False)) == PAIRS


@pytest.mark.parametrize(
    "comment", ["#a\tb\tcombined_score", "# u v w", "# my edge list", "% 2 2 1", "#a\tb\tsynCount"]
)
def test_other_comments_leave_the_values_alone(read, comment):
    assert listed(read(under(comment, "\t"))) == WHOLE


def matrices():
    generator = np.random.default_rng(0)
    for size in (3, 4, 7, 230):
        ring = np.roll(np.eye(size, dtype=int), 1, 1)
        yield f"binary {size}", ring
        yield f"counts {size}", generator.integers(1, 9, ring.shape) * (1 - np.eye(size, dtype=int))
    yield "real", generator.normal(size=(4, 4)).round(2)
    yield "bool", np.eye(5, dtype=bool)
    yield "dense counts", generator.integers(2, 99, (6, 6))
    yield "memberships", generator.integers(0, 2, (9, 4))
    yield "sparse counts", np.eye(9, 4, dtype=int) * 7


MATRICES = dict(matrices())


@pytest.mark.parametrize("name", MATRICES)
@pytest.mark.parametrize(
    "saved",
    [
        {},
        {"index_label": "cell", "sep": "\t"},
        {"index_label": False, "sep": " "},
        {"header": False},
        {"index": False},
        {"header": False, "index": False, "sep": ";", "decimal": ","},
    ],
    ids=str,
)
def test_an_adjacency_matrix_is_refused_by_name(read, name, saved):
    rows, columns = ([f"N{i}" for i in range(size)] for size in MATRICES[name].shape)
    content = pd.DataFrame(MATRICES[name], rows, columns).to_csv(**saved)
    with pytest.raises(mg.MaskError, match="adjacency matrix"):
        read(content, values=False)


@pytest.mark.parametrize(
    ("content", "arguments"),
    [
        ("Wiring\n,A,B,C\nA,,2,\nB,,,1\nC,5,,\n", {}),
        (",A,B,C,note\nA,0,about 2,0,x\nB,0,0,1,y\nC,5,0,0,z\nTotal,5,2,1,\n", {}),
        ("cell,A,B\nA,0,1\nB,1,0\n", {"inputs": 0, "outputs": 1, "header": True}),
        (pd.DataFrame(MATRICES["counts 4"]).to_csv(), {}),
        (pd.DataFrame(MATRICES["counts 4"]).to_csv(header=False), {}),
    ],
)
def test_a_matrix_with_blanks_or_numbers_for_labels(read, content, arguments):
    with pytest.raises(mg.MaskError, match="adjacency matrix"):
        read(content, **arguments)


@pytest.mark.parametrize(
    "content",
    [
        "2 3 4\n3 4 5\n4 5 6\n",
        "704.1 801.2 1\n704.3 801.2 1\n704.3 902.5 2\n704.4 801.2 1\n",
        "0 1 0.5\n1 2 0.25\n2 0 1\n",
        "1 0 1\n2 0 1\n3 0 1\n",
        "4 2 1 1999\n2 3 1 2000\n3 1 1 2001\n1 3 1 2001\n",
        "A 0 1\nB 1 1\nC 0 0\n",
        "A 250.1 1\nB 401.9 1\nC 250.1 2\n",
    ],
)
def test_small_lists_of_numbered_nodes_are_no_matrix(read, content):
    rows = map(str.split, content.splitlines())
    assert listed(read(content)) == [(a, b, float(value)) for a, b, value, *_ in rows]


@pytest.mark.parametrize("header", ["source target weight x\n", "# source target weight x\n"])
def test_a_header_or_positions_settle_that_it_is_no_matrix(read, header):
    body, edges = "0 1 1 0\n1 0 1 0\n1 1 0 1\n", [("0", "1", 1), ("1", "0", 1), ("1", "1", 0)]
    assert listed(read(header + body)) == listed(read(body, inputs=0, outputs=1)) == edges


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 12345\n"


@pytest.mark.parametrize("name", ["edges.csv", "edges.tsv.gz", "sets.gmt", "graph.mtx"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (POINTER, "Git LFS pointer.*git lfs pull"),
        (gzip.compress(POINTER.replace("\n", "\r\n").encode("utf-8-sig")), "Git LFS pointer"),
        ("/annex/objects/SHA256E-s12--4d4d.csv\n", "git-annex pointer"),
        ("\n<!DOCTYPE html>\n<html lang=en>\n", "Line 2.*web page"),
        ('<?xml version="1.0"?>\n<graphml a="b">\n', "XML.*from_networkx"),
    ],
    ids=["lfs", "lfs on windows", "annex", "html", "xml"],
)
def test_what_stands_in_for_a_file_is_refused_by_name(read, name, content, message):
    with pytest.raises(mg.MaskError, match=message):
        read(content, name)


def written(graph, **options):
    nx.write_edgelist(graph, file := io.BytesIO(), **options)
    return file.getvalue()


@pytest.mark.parametrize("delimiter", [" ", "\t", ",", ", ", ";", "|"])
@pytest.mark.parametrize("number", [float, np.float64, int])
@pytest.mark.parametrize(
    "others", [{}, {"note": "it's, 'weight': 9}", "old": {"weight": 8}, "path": [("weight", 7)]}]
)
def test_the_weights_that_networkx_writes_by_default(read, delimiter, number, others):
    edges = [("a", "b", number(1.25)), ("a", "7", number(2000)), ("b", "7", number(-3e-7))]
    graph = nx.DiGraph([(a, b, {**others, "weight": value}) for a, b, value in edges])
    content = b"# a comment\n" + written(graph, delimiter=delimiter)
    assert listed(read(content)) == edges
    assert listed(read(content, inputs=1, values=False)) == [(b, a) for a, b, _ in edges]


def test_other_attributes_and_none(read):
    assert listed(read(written(nx.DiGraph(PAIRS)))) == PAIRS
    content = written(nx.DiGraph([(a, b, {"flow": value}) for a, b, value in WHOLE]))
    assert listed(read(content)) == PAIRS
    assert listed(read(content, values="flow")) == WHOLE
    with pytest.raises(mg.MaskError, match="line 1 has no attribute 'cost'"):
        read(content, values="cost")


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("x y {}", "line 301 has no attribute 'weight'.*values=False"),
        ("x y {'weight': nan}", "line 301.*finite"),
        ("x y {'weight': 'high'}", "line 301.*finite"),
        ("x y {'weight': 1", "line 301.*two names and a dict"),
        ("New York y {'weight': 1}", "line 301.*two names and a dict"),
        ("#x y {'weight': 1}", "line 301.*comment="),
        ("0 y {'weight': 1}", "line 1 and line 301"),
    ],
)
def test_a_fault_among_rows_with_dicts(read, last, message):
    with pytest.raises(mg.MaskError, match=message):
        read("".join(f"{i} y {{'weight': 2}}\n" for i in range(300)) + last)


def test_weights_in_the_dicts_of_another_table_are_not_lost_in_silence(read):
    content = pd.DataFrame({"from": ["A"], "to": ["B"], "data": [{"k": 1, "weight": 2}]}).to_csv()
    with pytest.raises(mg.MaskError, match=r"line 2.*values=False"):
        read(content)
    assert listed(read(content, values=False)) == [("A", "B")]
