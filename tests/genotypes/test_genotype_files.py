"""Reading PLINK's files and VCF-Zarr, and writing .eigenvec."""

import shutil
import subprocess

import bed_reader
import imagecodecs
import numpy as np
import pytest
from cohorts import OPTIONS, bed, binomial, cohort, filled, pgen, vcz
from reference import SAMPLES, assert_accurate

import streampca
from streampca.formats.genotypes import arrays

COUNTS = cohort()
WRITERS = {
    "bed": lambda folder, counts: bed(folder / "x.bed", counts),
    "sample-major": lambda folder, counts: bed(folder / "x.bed", counts, "individual"),
    "pgen": lambda folder, counts: pgen(folder / "x.pgen", counts),
    "vcz": lambda folder, counts: vcz(folder / "x.vcz", counts),
}
needs_plink = pytest.mark.skipif(not shutil.which("plink2"), reason="plink2 is not installed")


def plink(folder, line):
    subprocess.run(["plink2", "--threads", "1", *line.split()], cwd=folder, check=True)


@pytest.fixture(params=WRITERS)
def path(request, tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "BAND_PEOPLE", 37)  # so that bands begin within a byte
    return WRITERS[request.param](tmp_path, COUNTS)


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
def test_every_format_and_solver(path, solver):
    pca = streampca.fit(path, 3, solver=solver, **OPTIONS)
    assert_accurate(pca, filled(COUNTS), factor=binomial(COUNTS))
    assert list(pca.feature_names_in_[:2]) == ["rs0", "rs1"]


def test_scores_and_statistics(path, both_routes):
    people, variants = np.arange(100, 0, -3), np.arange(603) % 7 > 0
    pca = streampca.fit(path, 3, features=variants, whiten=True, **OPTIONS)
    matrix, offset = pca.affine()
    expected = filled(COUNTS) @ matrix + offset
    np.testing.assert_allclose(pca.transform(path, samples=people), expected[people], atol=1e-5)
    errors = pca.reconstruction_error(path), pca.reconstruction_error(COUNTS)
    np.testing.assert_allclose(*errors, rtol=1e-6)
    found, plain = streampca.stats(path, samples=people), streampca.stats(COUNTS[people])
    for name in ("mean", "var", "min", "max", "n_nonzero", "n_missing", "n_samples"):
        np.testing.assert_allclose(getattr(found, name), getattr(plain, name), atol=1e-12)


def test_variants_as_the_samples(path):
    found = streampca.stats(path, sample_axes="variant").mean
    np.testing.assert_allclose(found, np.nanmean(COUNTS, axis=1))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("gaps.bed", (17.008335, 6.8861797)),
        ("sample_major.bed", (3.0710389, 2.0454432)),
        ("chr22.vcz.zip", (13.451033, 7.3398926)),
        ("padded_v3.vcz.zip", (3.0202206, 1.8802084)),
    ],
)
def test_files_of_other_software(name, values):
    if not (SAMPLES / name).exists():
        pytest.skip("the samples are absent")
    for solver in ("auto", "krylov"):
        for scale, value in zip(("binomial", False), values, strict=True):
            pca = streampca.fit(SAMPLES / name, 2, solver=solver, scale=scale, missing="mean")
            assert pca.singular_values_[0] == pytest.approx(value, rel=1e-7)


def test_the_error_for_gaps_gives_the_line_to_type(path):
    with pytest.raises(streampca.DataError) as caught:
        streampca.fit(path, 3, solver="krylov")
    line = str(caught.value).partition("For genotypes: ")[2]
    assert eval(line).scale == "binomial"
    with pytest.raises(streampca.DataError, match="the model needs that feature"):
        streampca.fit(filled(COUNTS), 3).transform(path)


@pytest.mark.parametrize(
    ("kind", "suffix", "kept"),
    [
        ("bed", ".bed", 0.9),
        ("bed", ".bim", 0.5),
        ("bed", ".fam", 0.5),
        ("bed", ".fam", 0),
        ("pgen", ".pgen", 0.9),
        ("pgen", ".pgen", 0.001),
        ("pgen", ".pvar", 0.5),
        ("pgen", ".psam", 0.5),
    ],
)
def test_a_file_that_is_cut_short_or_absent_is_named(tmp_path, kind, suffix, kept):
    path = WRITERS[kind](tmp_path, COUNTS)
    damaged = path.with_suffix(suffix)
    damaged.write_bytes(damaged.read_bytes()[: int(kept * damaged.stat().st_size)])
    for _ in range(2):
        with pytest.raises(streampca.StreamPCAError, match=f"x{suffix}"):
            streampca.open(path)
        damaged.unlink(missing_ok=True)


def test_a_fam_that_lacks_a_person_of_the_last_byte(tmp_path):
    """The .bed has the same size for 103 people as for 102."""
    path = bed(tmp_path / "x.bed", cohort(103))
    fam = path.with_suffix(".fam")
    fam.write_text("".join(fam.read_text().splitlines(keepends=True)[1:]))
    with pytest.raises(streampca.ReadError, match="x.fam"):
        streampca.open(path)


def test_ordinary_kinds_of_text(tmp_path):
    path = bed(tmp_path / "x.bed", COUNTS)
    bim = path.with_suffix(".bim")
    bim.write_bytes(bim.read_bytes().replace(b"\t", b"  ").replace(b"\n", b"\r\n") + b"\r\n")
    np.testing.assert_array_equal(
        bed_reader.open_bed(bed(tmp_path / "y.bed", COUNTS)).read(), COUNTS
    )
    other = pgen(tmp_path / "z.pgen", COUNTS)
    pvar = other.with_suffix(".pvar")
    other.with_suffix(".pvar.zst").write_bytes(imagecodecs.zstd_encode(pvar.read_bytes()))
    pvar.unlink()
    pca = streampca.fit(tmp_path / "y.bed", 3, **OPTIONS)
    np.testing.assert_allclose(pca.transform(path), pca.transform(other), atol=1e-5)


def test_people_without_a_stored_chunk_are_refused(tmp_path):
    path = vcz(tmp_path / "x.vcz", COUNTS, (603, 30, 2))
    (path / "call_genotype/c/0/1/0").unlink()
    for solver in ("covariance", "krylov"):
        with pytest.raises(streampca.DataError, match="rows 30 to 59 have no stored chunk"):
            streampca.fit(path, 3, solver=solver, **OPTIONS)


def test_eigenvec(tmp_path):
    counts = COUNTS.copy()
    counts[7] = np.nan
    path, out = bed(tmp_path / "x.bed", counts), tmp_path / "x.eigenvec"
    pca = streampca.StreamingPCA(3, whiten=True, **OPTIONS)
    pca.fit_transform(path, out=out)
    table = np.loadtxt(out, str, comments=None)
    assert list(table[0]) == ["#FID", "IID", "PC1", "PC2", "PC3"]
    assert list(table[8]) == ["f3", "p7", "NA", "NA", "NA"]
    called = filled(np.delete(counts, 7, axis=0))
    left, values, _ = np.linalg.svd((called - called.mean(axis=0)) * binomial(counts), False)
    found = np.delete(table, [0, 8], axis=0)[:, 2:].astype(float)
    np.testing.assert_allclose(np.abs(found), np.abs(left[:, :3]), atol=1e-6)
    np.testing.assert_allclose(np.loadtxt(tmp_path / "x.eigenval"), values[:3] ** 2 / 603, 1e-6)
    out.unlink()
    with pytest.raises(FileExistsError, match="x.eigenval"):
        pca.transform(path, out=out)
    pca.transform(path, out=out, samples=[9, 2], overwrite=True)
    assert list(np.loadtxt(out, object)[:, 1]) == ["p9", "p2"]
    with pytest.raises(streampca.OptionError, match="needs the samples' names"):
        pca.transform(counts, out=tmp_path / "y.eigenvec")
    assert not list(tmp_path.glob("*y.eigen*"))


@needs_plink
def test_against_plink(tmp_path):
    counts = np.delete(COUNTS, 5, axis=1)
    bed(tmp_path / "x.bed", counts, pheno=np.random.default_rng(0).normal(size=101).round(3))
    plink(tmp_path, "--bfile x --pca 3 meanimpute --make-pgen vzs --out theirs")
    pca = streampca.StreamingPCA(3, **OPTIONS)
    pca.fit_transform(tmp_path / "theirs.pgen", out=tmp_path / "ours.eigenvec")
    ours, theirs = (np.loadtxt(tmp_path / f"{n}.eigenvec", object) for n in ("ours", "theirs"))
    np.testing.assert_array_equal(ours[:, :2], theirs[:, :2])
    np.testing.assert_allclose(*(abs(t[:, 2:].astype(float)) for t in (ours, theirs)), atol=1e-5)
    np.testing.assert_allclose(*map(np.loadtxt, tmp_path.glob("*.eigenval")), rtol=1e-5)
    plink(tmp_path, "--bfile x --covar ours.eigenvec --glm --out test")
    assert "3 covariates loaded" in (tmp_path / "test.log").read_text()


@needs_plink
def test_a_pgen_with_several_alternative_alleles(tmp_path):
    lines = ["##fileformat=VCFv4.2", "#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT a b c"]
    lines += ["1 5 v A C,T . . . GT 1/2 0/2 ./.", "1 9 w A C . . . GT 0/0 0/1 1/1"]
    (tmp_path / "x.vcf").write_text("\n".join(lines).replace(" ", "\t") + "\n")
    plink(tmp_path, "--vcf x.vcf --make-pgen --out x")
    assert list(streampca.stats(tmp_path / "x.pgen").mean) == [1.5, 1]
