"""Small cohorts, written by the formats' own libraries."""

import bed_reader
import numpy as np
import pgenlib
import zarr

OPTIONS = {"scale": "binomial", "missing": "mean"}


def cohort(people=101, variants=603, gaps=0.02, seed=0):
    """Allele counts of four populations. One variant does not vary."""
    rng = np.random.default_rng(seed)
    chances = rng.beta(2, 3, (4, variants))[rng.integers(4, size=people)]
    counts = rng.binomial(2, chances).astype(float)
    counts[:, 5] = 2
    counts[rng.random(counts.shape) < gaps] = np.nan
    return counts


def labels(counts):
    people, variants = counts.shape
    return {
        "fid": [f"f{i // 2}" for i in range(people)],
        "iid": [f"p{i}" for i in range(people)],
        "chromosome": ["1"] * variants,
        "sid": [f"rs{j}" for j in range(variants)],
        "bp_position": list(range(1, variants + 1)),
        "allele_1": ["A"] * variants,
        "allele_2": ["G"] * variants,
    }


def bed(path, counts, major="SNP", **changes):
    properties = labels(counts) | changes
    shape = counts.shape
    with bed_reader.create_bed(path, *shape, properties=properties, major=major) as file:
        for row in counts.T if major == "SNP" else counts:
            file.write(np.ascontiguousarray(row))
    return path


def pgen(path, counts):
    named, calls = labels(counts), np.nan_to_num(counts, nan=-9).astype("i1")
    with pgenlib.PgenWriter(bytes(path), *counts.shape, nonref_flags=False) as file:
        file.append_biallelic_batch(np.ascontiguousarray(calls.T))
    people = (f"{f}\t{i}\tNA\n" for f, i in zip(named["fid"], named["iid"], strict=True))
    path.with_suffix(".psam").write_text("#FID\tIID\tSEX\n" + "".join(people))
    variants = (f"1\t{j + 1}\trs{j}\tG\tA\n" for j in range(counts.shape[1]))
    heading = "##source=a test\n#CHROM\tPOS\tID\tREF\tALT\n"
    path.with_suffix(".pvar").write_text(heading + "".join(variants))
    return path


def vcz(path, counts, chunks=(70, 30, 2)):
    named, root = labels(counts), zarr.open_group(path, mode="w")
    calls = np.stack([counts.T > 1, counts.T > 0], axis=2).astype("i1")
    calls[np.isnan(counts.T)] = -1
    root.create_array("call_genotype", data=calls, chunks=chunks)
    texts = {"sample_id": named["iid"], "variant_id": named["sid"], "contig_id": ["chr1"]}
    for name, text in (texts | {"variant_allele": [["G", "A", ""]] * len(calls)}).items():
        root.create_array(name, data=np.array(text, "T"))
    root.create_array("variant_contig", data=np.zeros(len(calls), "i1"))
    root.create_array("variant_position", data=np.array(named["bp_position"]))
    return path


def filled(counts):
    return np.where(np.isnan(counts), np.nanmean(counts, axis=0), counts)


def binomial(counts):
    """What each variant is multiplied by."""
    mean, varies = np.nanmean(counts, axis=0), np.nanstd(counts, axis=0) > 0
    return 1 / np.sqrt(np.where(varies, mean * (1 - mean / 2), 1))
