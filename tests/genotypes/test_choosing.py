"""Choosing people and variants by name, and one file for each chromosome."""

import numpy as np
import pytest
from click.testing import CliRunner
from cohorts import OPTIONS, bed, binomial, cohort, filled, labels, pgen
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


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
def test_a_file_for_each_chromosome(tmp_path, solver):
    pgen(tmp_path / "chr1.pgen", COUNTS[:, :200])
    for number, part in [(2, slice(200, 450)), (3, slice(450, None))]:
        named = {"sid": labels(COUNTS)["sid"][part]}
        named["chromosome"] = [str(number)] * len(named["sid"])
        bed(tmp_path / f"chr{number}.bed", COUNTS[:, part], **named)
    files, reading = str(tmp_path / "chr*.[bp][eg][de]*"), {"stack": "features"}
    variants = np.arange(603) % 5 > 0
    pca = streampca.fit(files, 3, solver=solver, features=variants, **reading, **OPTIONS)
    assert_accurate(pca, filled(COUNTS[:, variants]), factor=binomial(COUNTS[:, variants]))
    whole = bed(tmp_path / "all.bed", COUNTS)
    np.testing.assert_allclose(pca.transform(files, **reading), pca.transform(whole), atol=1e-5)
    np.testing.assert_allclose(streampca.stats(files, **reading).mean, np.nanmean(COUNTS, axis=0))
    if solver != "covariance":  # read along the storage, as one file is
        one = streampca.fit(whole, 3, solver=solver, features=variants, **OPTIONS)
        assert pca.info_.passes == pytest.approx(one.info_.passes, abs=0.1)
    pca.transform(files, out=tmp_path / "x.eigenvec", **reading)
    assert (tmp_path / "x.eigenvec").read_text().splitlines()[3].startswith("f1\tp2\t")


def test_people_by_name(tmp_path):
    pca = streampca.fit(path := bed(tmp_path / "x.bed", COUNTS), 3, **OPTIONS)
    found = pca.transform(path, samples=["p9", "p2"])
    np.testing.assert_allclose(found, pca.transform(COUNTS[[9, 2]]), atol=1e-5)


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
def test_a_stretch_of_variants(tmp_path, solver):
    counts = cohort(70, 600)
    path, some = bed(tmp_path / "x.bed", counts), counts[:60, 100:250]
    for choice in [{"features": slice(100, 250)}, {"sel": {"position": slice(101, 250)}}]:
        pca = streampca.fit(path, 3, solver=solver, samples=slice(60), **choice, **OPTIONS)
        assert_accurate(pca, filled(some), factor=binomial(some))
