"""What the commands print: tables for people, and JSON for scripts."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from ..estimator import StreamingPCA
from ..outputs.display import printable, summary, variance_rows

SHOWN_ARRAYS = 40
_RESULTS = (
    "n_components",
    "n_samples_seen",
    "n_features_in",
    "explained_variance",
    "explained_variance_ratio",
    "singular_values",
    "noise_variance",
)


def echo_table(rows: Sequence[Sequence[str]], align: str) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (f"{cell:{align}{width}}" for cell, width in zip(row, widths, strict=True))
        click.echo("  ".join(padded).rstrip())


def echo_json(result: dict[str, object]) -> None:
    click.echo(json.dumps(result, indent=2, default=lambda array: array.tolist()))


def echo_written(path: Path, as_json: bool, what: str = "", **facts: object) -> None:
    if as_json:
        echo_json({"output": str(path), **facts})
    else:
        click.echo(f"wrote {what}{printable(path)}")


def echo_model(pca: StreamingPCA, output: Path | None, as_json: bool) -> None:
    if as_json:
        result = {name: getattr(pca, f"{name}_") for name in _RESULTS}
        result["sampling_error"] = pca.sampling_error()
        echo_json({**result, "info": asdict(pca.info_), "output": output and str(output)})
        return
    echo_table(variance_rows(pca), ">")
    click.echo(f"\n{summary(pca)}")
    if output:
        click.echo(f"wrote {printable(output)}")


def echo_arrays(arrays: list[dict[str, Any]]) -> None:
    rows = [("array", "shape", "dtype", "axes")]
    for array in arrays[:SHOWN_ARRAYS]:
        shape = " × ".join(f"{size:,}" for size in array["shape"]) or "scalar"
        rows.append((array["name"], shape, array["dtype"], ", ".join(array["dims"] or ())))
    echo_table([row[: 3 + any(array["dims"] for array in arrays)] for row in rows], "<")
    if len(arrays) > SHOWN_ARRAYS:
        click.echo(f"and {len(arrays) - SHOWN_ARRAYS:,} more, which --json lists")
