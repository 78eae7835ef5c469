"""The example, on a small made-up pair of files in Reactome's layout."""

import warnings


def test_the_planted_pathways_come_first(example, tmp_path, capsys):
    pathways = example("pathways")
    ids = [*pathways.PLANTED, *(f"R-HSA-{number}" for number in range(9))]
    sets = [
        [f"Title {row}", name, "Reactome Pathway", *(f"G{row}_{gene}" for gene in range(20))]
        for row, name in enumerate(ids)
    ]
    (tmp_path / "sets.gmt").write_text("".join("\t".join(row) + "\n" for row in sets))
    (tmp_path / "relations.txt").write_text("R-HSA-1\tR-HSA-2\nR-MMU-1\tR-MMU-2\n")
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        pathways.main(["sets.gmt", "relations.txt"])
    output = capsys.readouterr().out
    ranked = [line for line in output.splitlines() if "Title" in line]
    assert sorted(line[-7:] for line in ranked[:3]) == ["Title 0", "Title 1", "Title 2"]
    assert "Dropped 12 of 240 edges" in output
