"""Tables as record batches. The modules here import pyarrow, so they are loaded on demand."""

from contextlib import AbstractContextManager

from ...errors import needing


def needing_tables(subject: str) -> AbstractContextManager[None]:
    return needing("duckdb pyarrow", f"{subject} needs the extra `tables`")
