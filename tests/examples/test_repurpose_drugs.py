"""The drug example finds held-out treatments, and proposes new ones within a pathway."""

import re
import sys

import pytest
import repurpose_drugs
from kge.generated import invented_medicine


@pytest.mark.parametrize("from_a_file", [False, True], ids=["no arguments", "whole diseases, from a file"])
def test_it_learns_and_proposes_ten_new_treatments(from_a_file, tmp_path, monkeypatch, capsys):
    rows, names = invented_medicine(), ["x", "link", "y", "x_type", "y_type"]
    (tmp_path / "kg.csv").write_text("".join(",".join(row[::-1]) + "\n" for row in [names, *rows]))
    arguments = [str(tmp_path / "kg.csv"), "--columns", *names, "--split-by", "tail", "--epochs", "8"]
    monkeypatch.setattr(sys, "argv", ["repurpose_drugs", *arguments * from_a_file])
    repurpose_drugs.main()
    printed = capsys.readouterr().out
    assert float(re.search(r"^both +(\S+)", printed, re.MULTILINE)[1]) > 0.2  # chance is 0.04
    proposed = re.findall(r"(drug (\d+)\.\d+) \| treats \| (disease (\d+)\.\d+)", printed)
    assert len(set(proposed)) == 10
    assert sum(here == there for _, here, _, there in proposed) >= 8
    assert not {(drug, "treats", disease, "drug", "disease") for drug, _, disease, _ in proposed} & set(rows)
