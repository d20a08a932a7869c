"""PLINK's file sets: .bed with .bim and .fam, and .pgen with .pvar and .psam."""

import io
import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TextIO

import numpy as np

from ...errors import NotFoundError, ReadError, UnsupportedDataError, needing
from ...kernels.calls import EXPANDED_BYTES, Calls, pack
from ...kernels.dense import row_slices
from ...sizes import ceil_div
from ...storage.arrays import Box, Session, StoredArray, extent
from ...storage.flat import FlatArray
from ...storage.locations import LocalLocation, Location
from ..item import Item
from ..lookup import DatasetNotFoundError
from ..variable import Variable
from .arrays import LABEL_BYTES, CallArray, genotypes, positions

Array = np.ndarray

MAGIC = b"\x6c\x1b"
SAMPLE_MAJOR, VARIANT_MAJOR = 0, 1  # the third byte of a .bed; any other is a .pgen's
BED_VALUES = np.array([2, np.nan, 1, 0], np.float32)
# By the low bits of the reference allele's count, which is -9 for a gap.
PGEN_VALUES = np.array([2, 1, 0, np.nan], np.float32)
BIM = ("CHROM", "ID", "CM", "POS", "ALT", "REF")
FAM = ("FID", "IID")
PGEN_PIECE = 2**20  # calls that pgenlib expands at a time


def _bed_calls(rows: FlatArray, across: slice, down: slice, session: Session) -> Calls:
    packed = rows.read((down, slice(across.start // 4, ceil_div(across.stop, 4))), session)
    return Calls.of(packed, across.stop - across.start, BED_VALUES, session.space.compiled)


class Bed(CallArray):
    def __init__(self, rows: FlatArray, people: int, variants: int) -> None:
        self.rows = rows
        self.inherit_from([rows])
        super().__init__(rows.name, people, variants)
        self.seconds_per_byte /= 16

    def calls(self, people: slice, variants: slice, session: Session) -> Calls:
        return _bed_calls(self.rows, people, variants, session)


class SampleMajorBed(StoredArray):
    dtype = np.dtype(np.float32)

    def __init__(self, rows: FlatArray, people: int, variants: int) -> None:
        self.rows, self.name, self.shape = rows, rows.name, (people, variants)
        self.grid = range(people + 1), (0, variants)
        self.inherit_from([rows])
        self.index_bytes = LABEL_BYTES * (people + variants)

    def read(self, box: Box, session: Session) -> Array:
        counted, first = session.tally.values + int(np.prod(extent(box))), box[1].start // 4 * 4
        calls = _bed_calls(self.rows, slice(first, box[1].stop), box[0], session)
        session.tally.values = counted
        return calls.toarray()[:, box[1].start - first :]

    def read_bytes(self, size: Sequence[int], threads: int) -> int:
        return EXPANDED_BYTES * size[0] * (size[1] + 32)


class Pgen(CallArray):
    """The hard calls, as pgenlib reads them."""

    seconds_per_byte = 1e-10

    def __init__(self, file: LocalLocation, people: int, alleles: Array) -> None:
        super().__init__(file.name, people, len(alleles))
        self.watch(file)
        self.offsets = np.append(0, alleles.cumsum()).astype(np.uintp)
        with Session() as session:
            if (stored := self._reader(session).get_variant_ct()) != len(alleles):
                raise ReadError(f"it has {stored:,} variants")
            # The last variant lies at the end, so this finds a truncated file.
            self.calls(slice(0, people), slice(stored - 1, stored), session)

    def _reader(self, session: Session) -> Any:
        with needing("pgenlib", f"{self.name} is read by pgenlib"):
            from pgenlib import PgenReader

        def opened() -> Any:
            people, variants = self.shape
            offsets = self.offsets if self.offsets[-1] > 2 * variants else None
            reader = PgenReader(os.fsencode(self.name), people, variants, None, offsets)
            session.callback(reader.close)
            return reader

        return session.keep(self, opened)

    def calls(self, people: slice, variants: slice, session: Session) -> Calls:
        width, count = extent((people, variants))
        packed = np.empty((count, ceil_div(width, 4)), np.uint8)
        try:
            reader, some = self._reader(session), width < self.shape[0]
            subset = np.arange(people.start, people.stop, dtype=np.uint32) if some else None
            reader.change_sample_subset(subset)
            for rows in row_slices(count, PGEN_PIECE // width):
                counts = np.empty((rows.stop - rows.start, width), np.int8)
                first, last = variants.start + rows.start, variants.start + rows.stop
                reader.read_range(first, last, counts, allele_idx=0)
                packed[rows] = pack(counts)
        except RuntimeError as error:
            raise ReadError(f"{self.name} is truncated or damaged: {error}") from None
        return Calls.of(packed, width, PGEN_VALUES, session.space.compiled)

    def packed_bytes(self, people: int, variants: int, threads: int) -> int:
        reader = 12 * self.shape[1] + 32 * self.shape[0]
        return super().packed_bytes(people, variants, threads) + 3 * PGEN_PIECE + reader


def _beside(file: Location, *suffixes: str) -> Location:
    """The first file that exists with this one's name and one of the suffixes."""
    address = "path" if isinstance(file, LocalLocation) else "url"
    stem = os.path.splitext(getattr(file, address))[0]
    others = [replace(file, **{address: stem + s}) for s in suffixes]  # type: ignore[type-var]
    if found := next((other for other in others if other.exists()), None):
        return found
    raise NotFoundError(f"{file.name} cannot be read without {others[0].name}, which is absent")


def _text(file: Location) -> TextIO:
    """Streamed where it can be, since a .pvar's annotations may be large."""
    if isinstance(file, LocalLocation) and not file.name.endswith(".zst"):
        return open(file.path, encoding="utf-8-sig", errors="replace")
    from imagecodecs import zstd_decode

    raw = file.read().tobytes()
    raw = zstd_decode(raw) if file.name.endswith(".zst") else raw
    return io.TextIOWrapper(io.BytesIO(raw), "utf-8-sig", "replace")


def _table(file: Location, plain: Sequence[str], wanted: Sequence[str]) -> dict[str, Array]:
    """Those of the `wanted` columns that it has. Without a header line they are named `plain`."""
    try:
        with _text(file) as lines:
            names = plain
            while (line := lines.readline()).startswith("#"):
                names = line[1:].split() if re.match(r"#(CHROM|FID|IID)\b", line) else names
            if not line:
                raise ValueError("it has no rows")
            if names is BIM and len(line.split()) == 5:  # the centimorgans may be left out
                names = BIM[:2] + BIM[3:]
            found = {name: at for at, name in enumerate(names) if name in wanted}
            rows, columns = itertools.chain([line], lines), list(found.values())
            table = np.loadtxt(rows, object, comments=None, usecols=columns, ndmin=2)
    except (OSError, ValueError, RuntimeError) as error:
        raise ReadError(f"{file.name} cannot be read, or is truncated: {error}") from None
    if lacking := [name for name in wanted if name not in found and name != "FID"]:
        raise ReadError(f"{file.name} has no column {lacking[0]}")
    return {name: column.copy() for name, column in zip(found, table.T, strict=True)}


def _bed(file: Location, mode: int, people: int, variants: int) -> StoredArray:
    rows, across = (variants, people) if mode == VARIANT_MAJOR else (people, variants)
    shape, size = (rows, ceil_div(across, 4)), file.stamp()[0]
    if size not in (None, needed := 3 + shape[0] * shape[1]):
        raise ReadError(f"it has {size:,} bytes, and they need {needed:,}")
    flat = FlatArray(file.name, file, 3, shape, np.uint8)
    # The size does not show up to three rows too few in the other file, but the padding does.
    with Session() as session:
        last = flat.read((slice(0, min(rows, 256)), slice(shape[1] - 1, shape[1])), session)
    spare = last >> 2 * (across % 4) if across % 4 else np.zeros(1)
    if len(np.unique(spare)) > 1:
        raise ReadError("it has calls beyond the last of them")
    return (Bed if mode == VARIANT_MAJOR else SampleMajorBed)(flat, people, variants)


class Plink:
    def find(self, item: Item) -> Variable | None:
        head, file = item.head, item.data
        if not head or not head.startswith(MAGIC):
            return None
        if item.dataset is not None:
            raise DatasetNotFoundError(
                f"{item.name} is a single array, so dataset={item.dataset!r} names nothing"
            )
        if len(head) < 3:
            raise file.truncated(3)
        is_bed, named_pgen = head[2] <= VARIANT_MAJOR, file.name.endswith(".pgen")
        if not is_bed and not isinstance(file, LocalLocation):
            raise UnsupportedDataError(f"pgenlib reads only local files; download {file.name}")
        order = 1 if named_pgen else -1  # a .bed and a .pgen often lie side by side
        psam = _beside(file, *(".psam", ".fam")[::order])
        pvar = _beside(file, *(".pvar", ".pvar.zst", ".bim")[::order])
        stamps = [(each, each.stamp()) for each in (psam, pvar)]
        people = _table(psam, FAM, FAM)
        variants = _table(pvar, BIM, ("ID", "CHROM", "POS", "ALT", "REF"))
        variants["POS"] = positions(variants["POS"], pvar.name)
        n, d = len(people["IID"]), len(variants["ID"])
        try:
            if is_bed:
                values = _bed(file, head[2], n, d)
            else:
                values = Pgen(file, n, np.array([2 + alt.count(",") for alt in variants["ALT"]]))
        except (ReadError, RuntimeError) as error:
            raise ReadError(
                f"{file.name} is truncated, or does not go with the {n:,} people of {psam.name} "
                f"and the {d:,} variants of {pvar.name}: {error}. Copy or write all three again"
            ) from None
        values.stamps = [*values.stamps, *stamps]
        labels = [variants[name] for name in ("ID", "CHROM", "POS", "ALT", "REF")]
        return genotypes(values, people["IID"], people.get("FID"), labels)
