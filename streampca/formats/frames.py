"""Frames in memory: pandas, Dask, Polars and Arrow. Their numeric columns are the features."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..errors import DataError, UnsupportedDataError
from ..options import Data
from ..storage.arrays import Box
from ..storage.memory import MemoryArray, with_room_for_gaps
from .foreign import is_a
from .foreign_labels import index_coordinates, labelled
from .labels import Coordinate
from .variable import Variable

DIMS = ("index", "column")
SAMPLED_TEXTS = 200


def _is_number(value: Data) -> bool:
    try:
        float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError):
        return False
    return True


def check_is_label(column: object, values: Sequence[object], name: str) -> None:
    """A column of numbers that was read as text must not pass for a label."""
    strays = [value for value in values if not _is_number(value)]
    if 2 * len(strays) < len(values):
        raise DataError(
            f"the column {column!r} of {name} holds numbers as text or objects, such as "
            f"{(strays or values)[0]!r}. Convert it to floats if it is a feature, or else drop it "
            "or make it the index"
        )


def _to_numpy(frame: Data, dtype: np.dtype) -> np.ndarray:
    plain = all(isinstance(each, np.dtype) for each in set(frame.dtypes))
    return frame.to_numpy(dtype) if plain else frame.to_numpy(dtype, na_value=np.nan)


class _PandasFrame(MemoryArray):
    def _slice(self, box: Box) -> np.ndarray:
        return _to_numpy(self.values.iloc[box], self.dtype)


def _numeric(frame: Data, sample: Callable[[], Data], name: str) -> tuple[Data, np.dtype]:
    """A pandas or Dask frame's features, and a dtype that holds them."""
    numbers = frame
    if any(dtype.kind not in "biuf" for dtype in set(frame.dtypes)):
        for at, (column, dtype) in enumerate(frame.dtypes.items()):
            if dtype.kind == "c":
                raise UnsupportedDataError(f"the column {column!r} of {name} has complex numbers")
            if dtype.kind in "OU" and dtype != "category":
                texts = sample().iloc[:, at].dropna()[:SAMPLED_TEXTS]
                check_is_label(column, texts.tolist(), name)
        numbers = frame.iloc[:, [at for at, d in enumerate(frame.dtypes) if d.kind in "biuf"]]

    def plain(dtype: Any) -> Any:
        """A nullable column needs room for NaN."""
        if isinstance(dtype, np.dtype):
            return dtype
        return getattr(dtype, "numpy_dtype", float) if dtype.kind == "f" else float

    return numbers, np.result_type(bool, *map(plain, set(numbers.dtypes)))


def pandas_frame(frame: Data, name: str) -> Variable:
    numbers, dtype = _numeric(frame, lambda: frame, name)
    coords = index_coordinates(frame.index, DIMS[0]) + index_coordinates(numbers.columns, DIMS[1])
    return Variable(_PandasFrame(numbers, name, dtype), DIMS, (0,), coords)


def dask_frame(frame: Data, name: str) -> Variable:
    import dask.array as da
    from dask import delayed

    numbers, dtype = _numeric(frame, lambda: frame.head(SAMPLED_TEXTS), name)
    # The dtypes may be a guess from the first rows, and integers then hide gaps.
    dtype, shape = with_room_for_gaps(dtype), (np.nan, len(numbers.columns))
    blocks = [
        da.from_delayed(delayed(_to_numpy, pure=True)(part, dtype), shape, dtype)
        for part in numbers.to_delayed()
    ]
    index = Coordinate(DIMS[0], DIMS[:1], frame.index)  # computed only if it is to be matched
    coords = [index, *index_coordinates(numbers.columns, DIMS[1])]
    return Variable(da.concatenate(blocks), DIMS, (0,), coords)


class _ArrowFrame(MemoryArray):
    def _slice(self, box: Box) -> np.ndarray:
        import narwhals as nw

        target = nw.Float32 if self.dtype == np.float32 else nw.Float64
        return self.values[box[0], box[1]].select(nw.all().cast(target)).to_numpy()


def arrow_frame(native: Data, name: str) -> Variable:
    import narwhals as nw

    if is_a(native, "pyarrow", "RecordBatch"):
        import pyarrow

        native = pyarrow.Table.from_batches([native])
    frame = nw.from_native(native, eager_only=True)
    kinds = {c: d for c, d in frame.schema.items() if d.is_numeric() or d == nw.Boolean}
    for column in (c for c, dtype in frame.schema.items() if dtype == nw.String):
        check_is_label(column, frame[column].drop_nulls()[:SAMPLED_TEXTS].to_list(), name)
    dtype = np.float32 if all(dtype == nw.Float32 for dtype in kinds.values()) else np.float64
    names = Coordinate(DIMS[1], DIMS[1:], np.array(list(kinds), object))
    return Variable(_ArrowFrame(frame[:, list(kinds)], name, dtype), DIMS, (0,), [names])


def pandas_series(data: Data, name: str) -> Variable:
    column = labelled(data)
    labels = column.labels
    return Variable(MemoryArray(column.values, name), labels.dims, None, labels.coords)


def dask_series(data: Data, name: str) -> Variable:
    return Variable(
        data.to_dask_array(), DIMS[:1], None, [Coordinate(DIMS[0], DIMS[:1], data.index)]
    )
