"""VCF-Zarr, as sgkit and bio2zarr write it. `call_genotype` is variants × samples × ploidy."""

import numpy as np

from ...errors import ReadError, UnsupportedDataError
from ...kernels.calls import Calls, pack
from ...sizes import ceil_div, round_up
from ...storage.arrays import Box, Session, StoredArray, extent, largest_step
from ...storage.nodes import Node, as_text
from ..lookup import lookup
from ..variable import Variable
from .arrays import CallArray, genotypes

Array = np.ndarray

CALLS = "call_genotype"
COUNTS = np.array([0, 1, 2, np.nan], np.float32)
MISSING = -1  # and -2 pads a call of fewer alleles
PIECE = 2**20  # calls that are counted at a time, unless a chunk has more


class AlleleCounts(CallArray):
    """How many of a call's alleles are not the reference. A call that lacks one is a gap."""

    def __init__(self, stored: StoredArray) -> None:
        self.stored = stored
        self.inherit_from([stored])
        super().__init__(stored.name, stored.shape[1], stored.shape[0])
        self.seconds_per_byte += 3e-10
        variants, people = map(largest_step, stored.grid[:2])
        self.piece = round_up(people, 4) if people > 1 else self.shape[0]
        self.piece_variants = variants * max(1, PIECE // (variants * self.piece))
        self.grid = stored.grid[1] if people > 1 else self.grid[0], stored.grid[0]
        self.chunk_grid = stored.chunk_grid[1], stored.chunk_grid[0]

    def written(self, box: Box, session: Session) -> bool:
        return self.stored.written((box[1], box[0], self.stored.everything[2]), session)

    def calls(self, people: slice, variants: slice, session: Session) -> Calls:
        width, count = extent((people, variants))
        packed = np.empty((count, ceil_div(width, 4)), np.uint8)
        for top in range(0, count, self.piece_variants):
            rows = slice(variants.start + top, variants.start + top + self.piece_variants)
            rows = slice(rows.start, min(rows.stop, variants.stop))
            for first in range(0, width, self.piece):
                some = slice(people.start + first, people.start + min(first + self.piece, width))
                alleles = self.stored.read((rows, some, self.stored.everything[2]), session)
                a, b = alleles[..., 0], alleles[..., -1]
                codes = (a > 0).view(np.uint8) + ((b > 0) & (alleles.shape[2] > 1))
                codes |= ((a < 0) | (b == MISSING)) * np.uint8(3)
                piece = pack(codes)
                packed[top : top + len(piece), first // 4 :][:, : piece.shape[1]] = piece
        return Calls.of(packed, width, COUNTS, session.space.compiled)

    def packed_bytes(self, people: int, variants: int, threads: int) -> int:
        size = min(variants, self.piece_variants), min(people, self.piece), self.stored.shape[2]
        reading = self.stored.read_bytes(size, threads) + 6 * size[0] * size[1]
        return super().packed_bytes(people, variants, threads) + reading


def _labels(root: Node, name: str, size: int) -> Array:
    values = lookup(root, name).array().read_all()
    if len(values) != size:
        raise ReadError(f"{root.name} has {len(values):,} of {name}, but {CALLS} has {size:,}")
    return values if values.dtype.kind in "iu" else as_text(values)


def variable(root: Node, dataset: str | None) -> Variable | None:
    node = root.child(CALLS) if dataset in (None, CALLS) else None
    if not node or len(node.shape or ()) != 3 or not root.child("variant_allele"):
        return None
    stored = node.array()
    count, people, ploidy = stored.shape
    if ploidy > 2:
        raise UnsupportedDataError(
            f"{node.name} has calls of {ploidy} alleles, and only 1 or 2 are read. Count them "
            "with sgkit, and pass that array"
        )
    has_ids, named = root.child("variant_id"), root.child("contig_id")
    ids = _labels(root, "variant_id", count) if has_ids else np.full(count, ".", object)
    contigs = as_text(named.array().read_all() if named else np.array(root.texts("contigs")))
    alleles = _labels(root, "variant_allele", count)
    counted = np.array([",".join(filter(None, row)) or "." for row in alleles[:, 1:]], object)
    chromosomes = contigs[_labels(root, "variant_contig", count)]
    places = _labels(root, "variant_position", count).astype(np.int64)
    labels = ids, chromosomes, places, counted, alleles[:, 0].copy()
    return genotypes(AlleleCounts(stored), _labels(root, "sample_id", people), None, labels)
