"""Undoing compression, shuffles and checksums into buffers of the declared size, GIL released."""

from collections.abc import Sequence

import numpy as np

from ..kernels.workspace import Workspace
from .locations import Bytes

# Rough seconds per decoded byte, for the planner.
COMPRESSORS = {
    "zlib": 12e-10,
    "gzip": 12e-10,
    "zstd": 7e-10,
    "blosc": 3e-10,
    "lz4": 3e-10,
    "lz4h5": 3e-10,
    "lzf": 15e-10,
}
CHECKSUMS = ("crc32c", "fletcher32")
CHECKSUM_BYTES = 4


def can_decode(codecs: Sequence[str]) -> bool:
    """Whether all are known, and every stage's size follows from the chunk's."""
    known = all(name in (*COMPRESSORS, *CHECKSUMS, "shuffle") for name in codecs)
    sized = [name for name in codecs if name not in CHECKSUMS]
    return known and not any(name in COMPRESSORS for name in sized[:-1])


def _decompress(name: str, data: Bytes, out: Bytes) -> Bytes:
    import imagecodecs

    if name == "blosc":
        # Blosc trusts its header, and would read past the end of a truncated chunk.
        if len(data) < 16 or int(data[12:16].view("<u4")[0]) > len(data):
            raise ValueError("it is shorter than its Blosc header says")
        return imagecodecs.blosc_decode(data, numthreads=1, out=out)
    if name == "lz4":
        return imagecodecs.lz4_decode(data, header=True, out=out)
    return getattr(imagecodecs, f"{'deflate' if name == 'zlib' else name}_decode")(data, out=out)


def strip_checksum(name: str, data: Bytes) -> Bytes:
    body, stored = data[:-CHECKSUM_BYTES], data[-CHECKSUM_BYTES:].tobytes()
    if name == "crc32c":
        import google_crc32c

        found = google_crc32c.value(body)
    else:
        import imagecodecs

        found = imagecodecs.h5checksum_fletcher32(body)
    if stored != found.to_bytes(CHECKSUM_BYTES, "little"):
        raise ValueError(f"it fails its {name} checksum")
    return body


def unshuffle(chunks: Bytes, itemsize: int, out: Bytes, space: Workspace) -> Bytes:
    """Each row of `chunks` is one chunk's planes of bytes, and any odd bytes after them."""
    whole = chunks.shape[1] - chunks.shape[1] % itemsize
    planes = chunks[:, :whole].reshape(len(chunks), itemsize, -1)
    if space.compiled and itemsize in (2, 4, 8):
        from ..kernels.compiled import layout

        layout.unshuffle(planes, out[:, :whole].view(f"<u{itemsize}"))
    else:
        for byte in range(itemsize):
            out[:, byte:whole:itemsize] = planes[:, byte]
    out[:, whole:] = chunks[:, whole:]
    return out


def decode(
    data: Bytes,
    codecs: Sequence[str],
    size: int,
    itemsize: int,
    space: Workspace,
    into: Bytes | None = None,
) -> Bytes:
    """Undo `codecs`, listed as they were applied. Raises `ValueError` with the reason.

    The last stage writes to `into`, if that is given.
    """
    for stage in reversed(range(len(codecs))):
        name = codecs[stage]
        if name in CHECKSUMS:
            data = strip_checksum(name, data)
            continue
        expected = size + (stage and CHECKSUM_BYTES * sum(map(codecs[:stage].count, CHECKSUMS)))
        out = None if stage else into
        if out is None:
            out = space.buffer(f"decoded {stage}", [expected], np.uint8)
        if name in COMPRESSORS:
            try:
                data = _decompress(name, data, out)
            except (RuntimeError, ValueError) as error:
                raise ValueError(
                    f"it is truncated, corrupt, or inflates past its declared {size:,} bytes "
                    f"({error})"
                ) from None
        elif len(data) == expected:
            data = unshuffle(data[None], itemsize, out[None], space)[0]
    if len(data) != size:
        raise ValueError(f"it holds {len(data):,} bytes, not the declared {size:,}")
    return data
