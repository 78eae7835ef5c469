import gzip
from pathlib import Path

import pytest

import maskgrad as mg
from tests.connections.helpers import listed

DATA = Path(__file__).parents[3] / "shared" / "data"
SETS = "Repair, late\tR-1\tTP53\tNA\nDeath\tR-2\tBAX\n"
EDGES = [("TP53", "Repair, late"), ("NA", "Repair, late"), ("BAX", "Death")]


@pytest.mark.parametrize(
    "content",
    [
        SETS,
        gzip.compress(SETS.encode()),
        SETS.replace("\n", "\t\t\r\n").encode("utf-8-sig"),
        SETS.replace("Repair, late", '"Repair, late"'),
        SETS.replace("\t", " \t "),
        SETS.replace("\t", ";"),
        SETS.replace("R-1", ""),
        "My sets\n\n# version 2\n" + SETS,
        "Name\tDescription\tGenes\n" + SETS,
    ],
)
def test_saved_forms_give_the_same_edges(read, content):
    assert listed(read(content, "sets.gmt")) == EDGES


def test_the_format_follows_the_ending_or_the_argument(read):
    assert listed(read(SETS, "SETS.GMT.txt")) == EDGES
    assert listed(read(SETS, "sets.dat", format="gmt")) == EDGES


@pytest.mark.parametrize("filler", ["Reactome Pathway", "filler", "na"])
def test_a_filler_is_no_member_and_a_repeated_name_points_to_the_ids(read, filler):
    content = f"Death\tR-1\t{filler}\tBAX\nRepair\tR-2\t{filler}\tATM\nDeath\tR-3\t{filler}\tFAS\n"
    with pytest.raises(mg.MaskError, match=r"line 1 and line 3.*'Death'.*outputs=1"):
        read(content, "sets.gmt")
    with pytest.raises(mg.MaskError, match="outputs=1"):
        read(content, "sets.gmt", duplicates="first")
    edges = [("BAX", "R-1"), ("ATM", "R-2"), ("FAS", "R-3")]
    assert listed(read(content, "sets.gmt", outputs=1)) == edges


def test_a_gene_that_comes_first_in_a_few_sets_is_a_member(read):
    assert read("S\t\tATM\tBAX\nT\t\tATM\tFAS\n", "s.gmt").input_names == ["ATM", "BAX", "FAS"]


def test_a_symbol_that_comes_first_in_many_sets_is_ambiguous(read):
    content = "".join(f"S{i}\t\tKEGG\tG{i}\n" for i in range(12))
    with pytest.raises(mg.MaskError, match=r"'KEGG'.*inputs=3"):
        read(content, "sets.gmt")
    assert len(read(content, "sets.gmt", inputs=3)) == 12
    assert len(read(content, "sets.gmt", inputs=2)) == 24


def test_a_filler_may_vary_in_case_and_spaces(read):
    content = "S\t\tSOME\xa0TEXT\tATM\nT\t\tSome text\tBAX\n"
    assert read(content, "sets.gmt").input_names == ["ATM", "BAX"]


@pytest.mark.parametrize("count", [2, 300])
def test_a_filler_that_stops_is_ambiguous(read, count):
    content = "".join(f"S{i}\t\tsome text\tG{i}\n" for i in range(count)) + "T\t\tBAX\tFAS\n"
    with pytest.raises(mg.MaskError, match=f"line {count + 1}.*inputs=3"):
        read(content, "sets.gmt")


def test_an_empty_set_stays_an_output(read):
    assert read(SETS + "Empty\tR-3\n", "sets.gmt").output_names == [
        "Death",
        "Empty",
        "Repair, late",
    ]


def test_repeated_members_and_sets(read):
    with pytest.raises(mg.MaskError, match=r"on line 2 \(.*duplicates="):
        read(SETS.replace("BAX", "BAX\tBAX"), "sets.gmt")
    with pytest.raises(mg.MaskError, match=r"line 1 and line 3.*duplicates='first'"):
        read(SETS * 2, "sets.gmt")
    assert listed(read(SETS * 2, "sets.gmt", duplicates="first")) == EDGES


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        ("", {}, "no edges"),
        (SETS + "Lost R-3 FAS\n", {}, "line 3 is no set"),
        (SETS + "Lost\t\tFAS\n", {"outputs": 1}, "line 3 is no set"),
        (SETS + "#1\tR-3\tFAS\n", {}, "line 3.*comment="),
        (SETS, {"outputs": 2}, "outputs=1"),
        (SETS, {"inputs": "genes"}, "first member"),
    ],
)
def test_faults(read, content, arguments, message):
    with pytest.raises(mg.MaskError, match=message):
        read(content, "sets.gmt", **arguments)


@pytest.mark.skipif(
    not (DATA / "ReactomePathways.gmt.gz").exists(), reason="needs Reactome's files"
)
def test_reactome():
    with pytest.raises(mg.MaskError, match="outputs=1"):
        mg.Connections.read(DATA / "ReactomePathways.gmt.gz")
    members = mg.Connections.read(DATA / "ReactomePathways.gmt.gz", outputs=1)
    assert (len(members), members.shape) == (103_378, (2_029, 10_690))
    relations = mg.Connections.read(DATA / "ReactomePathwaysRelation.txt.gz", inputs=1, outputs=0)
    human = [name for name in relations.nodes if name.startswith("R-HSA")]
    with pytest.warns(mg.MaskWarning, match="21,414 of 23,659"):
        assert len(relations.align(inputs=human, outputs=human, missing="drop")) == 2_245
