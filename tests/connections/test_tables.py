"""Tables as people save them read like clean ones, or say what settles them."""

import bz2
import gzip
import lzma
import os
import threading

import pandas as pd
import pytest

import maskgrad as mg
from tests.connections.helpers import listed

EDGES = [("A1", "B2", 3.5), ("NA", "Zoë", -1250.25), ("007", "B2", 2.0)]
PAIRS = [edge[:2] for edge in EDGES]
HEADER = "source,target,weight\n"
BODY = "A1,B2,3.5\nNA,Zoë,-1250.25\n007,B2,2\n"
CLEAN = HEADER + BODY
GERMAN = CLEAN.replace(",", ";").replace(".", ",")

SAME_EDGES = {
    "clean": CLEAN,
    "no header": BODY,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", "   "),
    "spaces and tabs": "A1\tB2 3.5\n NA  Zoë -1250.25\n007\tB2\t2 \n",
    "padding": CLEAN.replace(",", "  , ").replace("\n", " \n"),
    "tab as padding": CLEAN.replace(",", ",\t"),
    "tab as padding, no header": BODY.replace(",", ",\t"),
    "no-break spaces": CLEAN.replace(",", "\xa0,"),
    "decimal commas": GERMAN,
    "decimal commas, no header": GERMAN.partition("\n")[2],
    "decimal commas between spaces": "A1 B2 3,5\nNA Zoë -1250,25\n007 B2 2,0\n",
    "quoted decimal commas": HEADER + 'A1,B2,"3,5"\nNA,Zoë,"-1250,25"\n007,B2,2\n',
    "thousands points": GERMAN.replace("1250", "1.250"),
    "thousands spaces": GERMAN.replace("1250", "1\xa0250"),
    "thousands commas": CLEAN.replace("-1250.25", '"-1,250.25"'),
    "typographic minus": CLEAN.replace("-", "\u2212"),
    "exponents": CLEAN.replace("3.5", "3.5E+00"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "cr cr lf": CLEAN.replace("\n", "\r\r\n"),
    "no last line end": CLEAN.rstrip(),
    "utf-8 mark": CLEAN.encode("utf-8-sig"),
    "joined with their marks": CLEAN.replace("\nNA", "\n\ufeffNA").encode("utf-8-sig"),
    "gzip without the ending": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "a score": CLEAN.replace("weight", "Score"),
    "a sign": CLEAN.replace("weight", "sign"),
    "header case": "SOURCE, Target ,Weight\n" + BODY,
    "from and to": "from,to,weight\n" + BODY,
    "input and output": "inputs,outputs,weights\n" + BODY,
    "pre and post": "pre_root_id,post_root_id,weight\n" + BODY,
    "columns reversed": "weight,target,source\n3.5,B2,A1\n-1250.25,Zoë,NA\n2,B2,007\n",
    "quotes": '"source","target","weight"\n"A1","B2","3.5"\n"NA","Zoë",-1250.25\n"007",B2,2\n',
    "padded quotes": HEADER + ' "A1" ,\t"B2",3.5\nNA,Zoë,-1250.25\n007,B2,2\n',
    "blank rows": "\n\n" + CLEAN.replace("\n", "\n \n,,\n") + '"","",""\n',
    "comments": '# made, by hand\n% 3 "edges\n' + CLEAN + "# A1,Zoë,4\n#the end\n",
    "a long preamble": "# licence text, and more of it\n" * 5000 + CLEAN,
    "commented header": "# SNAP\n# weight to from\n3.5\tB2\tA1\n-1250.25\tZoë\tNA\n2\tB2\t007\n",
    "title": "Edges from genes to pathways\n" + CLEAN,
    "title over spaces": "Edges from genes to pathways\n" + CLEAN.replace(",", " "),
    "title from a spreadsheet": "Table S1,,\n,,\nNodes,Nodes,Values\n" + CLEAN,
    "title with a stray quote": '"Table S1, revised\n' + CLEAN,
    "title, no header": "My network\n" + BODY,
    "title set apart, no header": "My very own network\n\n" + BODY.replace(",", " "),
    "code fence": f"```csv\n{CLEAN}```\n",
    "markdown": "|source|target|weight|\n|---|:--|--:|\n"
    "|A1|B2|3.5|\n|NA|Zoë|-1250.25|\n|007|B2|2|\n",
    "columns between from and to": "from weight to\nA1 3.5 B2\nNA -1250.25 Zoë\n007 2 B2\n",
    "excel's hint": "sep=;\n" + GERMAN,
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": HEADER + BODY.replace("\n", ",\n"),
    "pandas index": "," + HEADER + "0,A1,B2,3.5\n1,NA,Zoë,-1250.25\n2,007,B2,2\n",
    "pandas index, no header": "0,A1,B2,3.5\n1,NA,Zoë,-1250.25\n2,007,B2,2\n",
    "r write.table": '"source" "target" "weight"\n"1" "A1" "B2" 3.5\n"4" "NA" "Zoë" -1250.25\n'
    '"9" "007" "B2" 2\n',
    "extra columns": 'source,note,target,weight,type\nA1,"two\nlines",B2,3.5,x\n'
    'NA,5" tall,Zoë,-1250.25\n007,,B2,2,y\n',
}


@pytest.mark.parametrize("form", SAME_EDGES)
def test_saved_forms_give_the_same_edges(read, form):
    assert listed(read(SAME_EDGES[form])) == EDGES


AB = [("A", "B"), ("C", "D")]
# The file, what its error must say, the arguments that settle it, and the edges then.
AMBIGUOUS = {
    "unknown header": (
        "gene,pathway\nA,B\nC,D\n",
        "inputs= and outputs=.*line 1",
        {"inputs": "gene", "outputs": "pathway"},
        AB,
    ),
    "unknown header over numbers": (
        "foo,bar,baz\nA,B,1\n",
        "line 1.*header=True",
        {"header": True, "inputs": 0, "outputs": 1, "values": 2},
        [("A", "B", 1.0)],
    ),
    "words over codes": (
        "kinase,substrate\nA,B\nC,D\nE,F\n",
        "line 1.*header=True",
        {"header": True},
        [*AB, ("E", "F")],
    ),
    "words over words": (
        "kinase\tsubstrate\nakt\tfoxo\nerk\telk\n",
        "line 1.*header=True",
        {"header": True},
        [("akt", "foxo"), ("erk", "elk")],
    ),
    "codes over codes": (
        "BAIT1,PREY1\nTP53,MDM2\n",
        "line 1.*header=True or header=False",
        {"header": False},
        [("BAIT1", "PREY1"), ("TP53", "MDM2")],
    ),
    "a sign beside the weight": (
        "from,to,weight,sign\nA,B,2,-1\n",
        "'weight' or 'sign'.*values=",
        {"values": "sign"},
        [("A", "B", -1.0)],
    ),
    "signs as words": (
        "from,to,Sign\nA,B,up\nC,D,down\n",
        "line 2.*values=False",
        {"values": False},
        AB,
    ),
    "a value that is no weight": (
        "from,to,p_value\nA,B,0.01\n",
        "values='p_value'.*values=False",
        {"values": False},
        AB[:1],
    ),
    "numbers under an unknown name": (
        "from,to,Gewicht\nA,B,2\n",
        "values='Gewicht'",
        {"values": "gewicht"},
        [("A", "B", 2.0)],
    ),
    "commas in a table of spaces": (
        "A B,b 1\nC D,d 2\n",
        "line 1.*separator=' '",
        {"separator": " "},
        [("A", "B,b", 1.0), ("C", "D,d", 2.0)],
    ),
    "signs under an unknown name": (
        "from,to,mode\nA,B,+\nC,D,-\n",
        "values='mode'",
        {"values": "mode"},
        [("A", "B", 1.0), ("C", "D", -1.0)],
    ),
    "a title that ends in a node": ("Table 1\n1 2\n", "line 1.*skip=1", {"skip": 1}, [("1", "2")]),
    "a title that ends in a number": (
        "Edges of 2020\nA B 1\nC D 2\n",
        "line 1.*skip=1",
        {"skip": 1},
        [("A", "B", 1.0), ("C", "D", 2.0)],
    ),
    "ditto marks": (
        'from,to,note\nA,B,"\nC,D,"\n',
        "line 2.*joins 2 lines.*quote=None",
        {"quote": None},
        AB,
    ),
    "two usual pairs": (
        "source,target,from,to\nx,y,A,B\nx,y,C,D\n",
        "inputs= and outputs=",
        {"inputs": "from"},
        AB,
    ),
    "nodes called source and target": (
        "source,A\nsource,target\nA,target\n",
        "line 1.*header=False",
        {"header": False},
        [("source", "A"), ("source", "target"), ("A", "target")],
    ),
    "an edge from source to target": (
        "source,target,3\nA,B,1\n",
        "line 1.*header=False",
        {"header": False},
        [("source", "target", 3.0), ("A", "B", 1.0)],
    ),
    "three names": ("A pp B\nC pp D\n", "line 1.*inputs=", {"inputs": 0, "outputs": 2}, AB),
    "two separators": (
        "A;1,B\nC;2,D\n",
        "line 1.*separator=",
        {"separator": ","},
        [("A;1", "B"), ("C;2", "D")],
    ),
    "comma or thousands": (
        "A;B;2\nC;D;1,250\n",
        "line 2.*1250 or 1.25.*decimal=",
        {"decimal": "."},
        [("A", "B", 2.0), ("C", "D", 1250.0)],
    ),
    "point or thousands": (
        "A;B;980\nC;D;1.250\n",
        "line 2.*decimal=",
        {"decimal": ","},
        [("A", "B", 980.0), ("C", "D", 1250.0)],
    ),
    "both marks": (
        "A;B;0,5\nC;D;1.250\n",
        "line 1.*line 2.*decimal=",
        {"decimal": ","},
        [("A", "B", 0.5), ("C", "D", 1250.0)],
    ),
    "a tag as a name": (
        "A,B\n#C,D\n",
        "line 2.*comment=False",
        {"comment": False},
        [("A", "B"), ("#C", "D")],
    ),
    "a percentage as a name": (
        "A,B\n% C,D\n",
        "line 2.*comment=False",
        {"comment": False},
        [("A", "B"), ("% C", "D")],
    ),
    "an edge commented out": ("A,B\n#X,Y\nC,D\n", "line 2.*comment='#'", {"comment": "#"}, AB),
    "a quote in a name": (
        'A,B\n"C,D\n',
        "line 2.*quote=None",
        {"quote": None},
        [("A", "B"), ('"C', "D")],
    ),
    "text after a quote": (
        'from,to\n"A" x,B\n',
        "line 2.*quote=None",
        {"quote": None},
        [('"A" x', "B")],
    ),
    "a title or a broken edge": ("A\nA,B\nC,D\n", "line 1.*skip=1", {"skip": 1}, AB),
    "a missing value": (
        HEADER + "A,B,1\nC,D,n/a\n",
        "line 3.*values=False",
        {"values": False},
        AB,
    ),
}


@pytest.mark.parametrize("case", AMBIGUOUS)
def test_an_ambiguous_file_names_the_line_and_the_argument(read, case):
    content, message, arguments, edges = AMBIGUOUS[case]
    with pytest.raises(mg.MaskError, match=f"edges.csv: .*{message}"):
        read(content)
    assert listed(read(content, **arguments)) == edges


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("Zoë", "cp1252"),
        ("Plzeň", "cp1250"),
        ("Белок", "cp1251"),
        ("Müller", "mac-roman"),
        ("Müller", "cp850"),
        ("Białko", "cp1250"),
        ("蛋白質", "shift-jis"),
        ("蛋白", "gbk"),
    ],
)
def test_an_encoding_is_never_guessed(read, name, encoding):
    content = f"from,to\nA,B\nA,{name}\n".encode(encoding)
    with pytest.raises(mg.MaskError, match=r"line 3.*encoding="):
        read(content)
    assert read(content, encoding=encoding).output_names == ["B", name]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("content", [CLEAN, CLEAN.replace("ë", "e")], ids=["accents", "ascii"])
def test_a_wide_encoding_is_asked_for(read, content, encoding):
    with pytest.raises(mg.MaskError, match=r"encoding=.*'utf-16'"):
        read(content.encode(encoding))
    assert listed(read(content.encode(encoding), encoding=encoding)) == listed(read(content))


def test_a_first_row_is_an_edge_if_a_name_comes_again_anywhere(read):
    rows = "akt,foxo\n" + "".join(f"g{i},p\n" for i in range(500))
    with pytest.raises(mg.MaskError, match="line 1 may be the header"):
        read(rows)
    assert listed(read(rows + "foxo,p\n"))[0] == ("akt", "foxo")


@pytest.mark.parametrize("header", ["", "from,to,sign\n"])
def test_plus_and_minus_are_values(read, header):
    assert listed(read(header + "A,B,+\nC,D, -\n")) == [("A", "B", 1.0), ("C", "D", -1.0)]


def test_a_frame_finds_its_values_as_a_file_does():
    frame = pd.DataFrame({"from": ["A"], "to": ["B"], "sign": [-1]})
    assert listed(mg.Connections.from_dataframe(frame)) == [("A", "B", -1.0)]
    with pytest.raises(mg.MaskError, match="values='logFC'"):
        mg.Connections.from_dataframe(frame.rename(columns={"sign": "logFC"}))


def test_ids_years_and_notes_are_no_values(read):
    assert listed(read("from,to,PubMed ID,year,note\nA,B,9001,1999,x\nC,D,9002,2001,y\n")) == AB


def test_tabs_in_some_names_do_not_become_the_separator(read):
    assert read("A,B,1\nC\tc,D,2\n").input_names == ["A", "C\tc"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no edges"),
        (HEADER, "no edges"),
        ("A\nB\n", "no edges.*line 1"),
        (CLEAN + "A1,,4\n", "line 5.*no output"),
        (CLEAN + "Total,,-1244.75\n", "line 5.*no output"),
        (CLEAN + "A1\n", "line 5 has 1 cells"),
        (CLEAN + "Smith, J,B2,1\n", "line 5 has 4 cells"),
        (HEADER + "7,8,3,5\n9,8,2,5\n", "line 2 has 4 cells"),
        ("A B\nC D\nE F G\n", "line 3 has 3 cells"),
        (CLEAN + "A,B,inf\n", "line 5.*finite"),
        (CLEAN + "A,B,1e999\n", "line 5.*finite"),
        (CLEAN + "A,B,1_0\n", "line 5.*finite"),
        ("A,B,n/a\nC,D,1\n", "line 1.*finite"),
        (CLEAN + "A\0,B,1\n", "line 5.*NUL"),
        ("from,to\nA,B\nfrom,to\nC,D\n", "header is repeated on line 3"),
        (CLEAN.encode() + "é,B,1\n".encode("cp1252"), "line 5.*encoding="),
        (gzip.compress(CLEAN.encode())[:-9], "gzip"),
        (b"PK\x03\x04....", "Excel"),
    ],
)
def test_a_fault_is_reported_with_its_line(read, content, message):
    with pytest.raises(mg.MaskError, match=message):
        read(content)


def test_lines_are_counted_through_blocks_comments_and_quoted_line_ends(read, monkeypatch):
    monkeypatch.setattr("maskgrad.connections.files.text.BLOCK_CHARACTERS", 1000)
    rows = "".join(f'g{i},p,"a\nnote"\n' if i % 999 else f"# c\ng{i},p,\n" for i in range(20_000))
    with pytest.raises(mg.MaskError, match="line 20002 and line 40002"):
        read(f"from,to,note\n{rows}g10000,p,again\n")


def test_padded_names_are_stripped(read):
    row = "A1 , B2   ,3,chemical\n"
    assert listed(read("Source,Target,Weight,Type\n" + row)) == [("A1", "B2", 3.0)]
    assert listed(read(row)) == [("A1", "B2", 3.0)]


def test_a_pair_listed_under_two_types(read):
    content = "Source,Target,Weight,Type\nA,B,3,chemical\nA,C,1,chemical\nA,B,2,electrical\n"
    with pytest.raises(mg.MaskError, match=r"'A' -> 'B'.*line 2 and line 4.*duplicates="):
        read(content)
    assert listed(read(content, duplicates="sum")) == [("A", "B", 5.0), ("A", "C", 1.0)]
    assert listed(read(content, duplicates="first")) == [("A", "B", 3.0), ("A", "C", 1.0)]


def test_names_stay_text(read):
    content = 'from,to\nNA,"Smith, J"\n007,7\n1E5,"say ""hi"""\nnull,True\n'
    expected = [("NA", "Smith, J"), ("007", "7"), ("1E5", 'say "hi"'), ("null", "True")]
    assert listed(read(content)) == expected


def test_a_third_column_of_text_needs_no_header_if_the_first_two_share_names(read):
    assert listed(read("A,B,gap\nB,C,chemical\n")) == [("A", "B"), ("B", "C")]


def test_two_spellings_of_an_accent_or_a_space_are_one_name(read):
    assert read("A,x y\nB,x\xa0y\n").output_names == ["x y"]
    assert read("A,Zoe\u0308\nB,Zo\xeb\n").output_names == ["Zoe\u0308"]


def test_parent_before_child_without_a_header(read):
    content = "R-1\tR-2\nR-1\tR-3\n"
    edges = [("R-2", "R-1"), ("R-3", "R-1")]
    assert listed(read(content, "relations.txt", inputs=1, outputs=0)) == edges
    assert listed(read(content, "relations.txt", outputs=0)) == edges


def test_columns_are_chosen_by_name_or_position(read):
    content = "Table 2\nGene Symbol,Set,p,Score\nA,B,0.1,4\n"
    assert listed(read(content, inputs="gene_symbol", outputs="SET")) == [("A", "B", 4.0)]
    assert listed(read(content, inputs=1, outputs=0, values=-1)) == [("B", "A", 4.0)]
    assert listed(read(CLEAN, values=False)) == PAIRS
    assert listed(read(CLEAN, inputs="target")) == [(b, a, value) for a, b, value in EDGES]


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
@pytest.mark.parametrize("index", [True, False])
def test_what_pandas_writes(read, separator, index):
    frame = pd.DataFrame([*EDGES, ("a b", 'c,"d";', 0.5)], columns=["source", "target", "weight"])
    content = frame.to_csv(sep=separator, index=index)
    assert listed(read(content)) == list(frame.itertuples(index=False, name=None))


def test_row_numbers_are_not_taken_for_names(read):
    with pytest.raises(mg.MaskError, match="counts the rows"):
        read(",a,b\n0,A,B\n1,C,D\n", inputs=0, outputs=1)


@pytest.mark.parametrize(
    "arguments",
    [
        {"inputs": 3},
        {"inputs": "gene"},
        {"inputs": True},
        {"inputs": 0, "outputs": 0},
        {"values": 1.5},
        {"header": 0},
        {"duplicates": "mean"},
        {"format": "xlsx"},
        {"separator": "::"},
        {"decimal": ";"},
        {"encoding": "zlib"},
        {"comment": ""},
        {"skip": -1},
        {"sheet": 1.5},
        {"sheet": "S1"},
        {"max_edges": None},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(read, arguments):
    with pytest.raises(mg.MaskError, match=f"{next(iter(arguments))}="):
        read(CLEAN, **arguments)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_read_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(
        target=pipe.write_bytes, args=(gzip.compress(CLEAN.encode()),), daemon=True
    ).start()
    assert listed(mg.Connections.read(pipe)) == EDGES


@pytest.mark.parametrize("rows", [[["a", "b"], ["c", "d"]], [["a", 7, 0.5], ["c", 8, 2.0]]])
def test_the_numbers_that_pandas_gives_unnamed_columns_are_no_edge(read, rows):
    text = pd.DataFrame(rows).to_csv(index=False)
    with pytest.raises(mg.MaskError, match=r"line 1 may be the header.*header=True"):
        read(text)
    assert read(text, inputs=0, outputs=1, header=True).input_names == ["a", "c"]


def test_row_numbers_before_numbered_nodes_are_not_taken_for_inputs(read):
    text = pd.DataFrame([[5, 1], [7, 2], [3, 8]]).to_csv(header=False)
    with pytest.raises(mg.MaskError, match=r"line 1.*inputs= and outputs="):
        read(text)
    assert listed(read(text, inputs=1, outputs=2)) == [("5", "1"), ("7", "2"), ("3", "8")]
