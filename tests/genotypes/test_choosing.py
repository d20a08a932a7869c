"""Choosing people and variants by name, and one file for each chromosome."""

import pytest
from click.testing import CliRunner
from cohorts import bed, cohort, filled
from reference import assert_accurate

import streampca
from streampca.cli.commands import main

COUNTS = cohort()


@pytest.mark.parametrize("lines", ["f{} {}", "#FID\tIID\nf{}\t{}"], ids=["plain", "heading"])
def test_the_lists_of_plink_on_the_command_line(tmp_path, monkeypatch, lines):
    monkeypatch.chdir(tmp_path)
    bed(tmp_path / "x.bed", COUNTS, iid=["a", "b"] * 50 + ["a"])  # unique only within a family
    heading, _, line = lines.rpartition("\n")
    people = (line.format(i // 2, "ab"[i % 2]) for i in range(10, 90))
    (tmp_path / "people.txt").write_text("\n".join([heading, *people]))
    (tmp_path / "x.prune.in").write_text("".join(f"rs{j}\n" for j in range(0, 603, 2)))
    command = "fit x.bed -k 3 --missing mean --samples people.txt --features x.prune.in -o model.h5"
    assert CliRunner().invoke(main, command, catch_exceptions=False).exit_code == 0
    assert_accurate(streampca.load("model.h5"), filled(COUNTS[10:90, ::2]))
