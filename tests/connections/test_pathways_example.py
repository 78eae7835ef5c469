"""The example, on a small made-up pair of files in Reactome's layout."""

import runpy
import sys
import warnings
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "pathways.py"


def test_the_planted_pathways_come_first(tmp_path, monkeypatch, capsys):
    example = runpy.run_path(str(EXAMPLE))
    ids = [*example["PLANTED"], *(f"R-HSA-{number}" for number in range(9))]
    sets = [
        [f"Title {row}", name, "Reactome Pathway", *(f"G{row}_{gene}" for gene in range(20))]
        for row, name in enumerate(ids)
    ]
    (tmp_path / "sets.gmt").write_text("".join("\t".join(row) + "\n" for row in sets))
    (tmp_path / "relations.txt").write_text("R-HSA-1\tR-HSA-2\nR-MMU-1\tR-MMU-2\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["pathways.py", "sets.gmt", "relations.txt"])
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        example["main"]()
    output = capsys.readouterr().out
    ranked = [line for line in output.splitlines() if "Title" in line]
    assert sorted(line[-7:] for line in ranked[:3]) == ["Title 0", "Title 1", "Title 2"]
    assert "Dropped 12 of 240 edges" in output
