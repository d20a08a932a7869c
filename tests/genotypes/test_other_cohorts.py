"""A query is matched by variant and alleles."""

import numpy as np
import pytest
from cohorts import OPTIONS, bed, cohort, labels, vcz

import streampca

REFERENCE, QUERY = cohort(60, 200), cohort(30, 200, seed=1)
VARIANT_COLUMNS = ("chromosome", "sid", "bp_position", "allele_1", "allele_2")


@pytest.fixture(scope="module")
def pca(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    streampca.fit(bed(folder / "x.bed", REFERENCE), 3, **OPTIONS).save(folder / "model.h5")
    return streampca.load(folder / "model.h5")


def query(path, kept=slice(None), **changes):
    """With every third pair of alleles swapped, and the variants that are `kept`."""
    counts = QUERY.copy()
    named = {name: np.array(labels(QUERY)[name], object) for name in VARIANT_COLUMNS}
    counts[:, ::3], named["allele_1"][::3], named["allele_2"][::3] = 2 - counts[:, ::3], "G", "A"
    for name, (at, value) in changes.items():
        named[name][at] = value
    return bed(path, counts[:, kept], **{name: list(each[kept]) for name, each in named.items()})


def assert_same(pca, path, counts, **options):
    for method in (pca.transform, pca.reconstruction_error):  # along the storage, and by rows
        np.testing.assert_allclose(method(path, **options), method(counts), rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"bp_position": (slice(None), np.arange(200) + 7)},
        {"sid": (slice(0, 150), "."), "chromosome": (slice(None), "chr1")},
        {"sid": (slice(None), [f"1:{j}" for j in range(200)])},
        {"sid": (11, "rs10")},
        {"allele_1": ([3, 4], "0")},
    ],
    ids=["swapped", "other build", "no names", "other names", "repeated name", "unseen allele"],
)
@pytest.mark.parametrize("kept", [slice(None), slice(None, None, -1)], ids=["in order", "reversed"])
def test_variants_are_found_and_flipped(pca, tmp_path, changes, kept):
    assert_same(pca, query(tmp_path / "y.bed", kept, **changes), QUERY)


def test_another_format(pca, tmp_path):
    assert_same(pca, vcz(tmp_path / "y.vcz", QUERY), QUERY)


def test_what_is_absent_or_has_other_alleles(pca, tmp_path):
    path = query(tmp_path / "y.bed", slice(2, None), allele_1=(7, "T"))
    listed = r"2 absent: rs0 \(G/A\), rs1 .*1 with other alleles: rs7 .*absent=\"mean\""
    with pytest.raises(streampca.DataError, match=listed):
        pca.transform(path)
    for absent, value in [("mean", pca.mean_[[0, 1, 7]]), ("zero", 0)]:
        counts = QUERY.copy()
        counts[:, [0, 1, 7]] = value
        assert_same(pca, path, counts, absent=absent)


def test_a_query_with_nothing_in_common(pca, tmp_path):
    path = query(tmp_path / "y.bed", sid=(slice(None), "."), chromosome=(slice(None), "2"))
    with pytest.raises(streampca.DataError, match="lacks 200 of the model's 200"):
        pca.transform(path, absent="mean")


def test_more_people_are_flipped_too(tmp_path):
    counts = np.nan_to_num(REFERENCE)
    pca = streampca.fit(bed(tmp_path / "x.bed", counts), 3)
    swapped = bed(tmp_path / "y.bed", 2 - counts, allele_1=["G"] * 200, allele_2=["A"] * 200)
    np.testing.assert_allclose(pca.partial_fit(swapped).mean_, counts.mean(axis=0))
