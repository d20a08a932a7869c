"""The library's options as command-line flags. The library has their defaults and checks them."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

_INTEGER = re.compile(r"-?\d+")


class _Parsed(click.ParamType):
    def __init__(self, name: str, parse: Callable[[str], Any], wanted: str) -> None:
        self.name, self.parse, self.wanted = name, parse, wanted

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        try:
            return self.parse(value) if isinstance(value, str) else value
        except ValueError:
            self.fail(f"give {self.wanted}", param, ctx)  # not the value, which may be a secret


def _components(text: str) -> int | float | str:
    if text in ("auto", "all"):
        return text
    return int(text) if _INTEGER.fullmatch(text) else float(text)


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _axes(text: str) -> list[int | str]:
    return [int(item) if _INTEGER.fullmatch(item) else item for item in _items(text)]


def _selection(text: str) -> Any:
    if text.endswith((".npy", ".txt")):
        return Path(text)
    if re.fullmatch(r"(-?\d+)?(:(-?\d+)?){1,2}", text):
        chosen = slice(*(int(part) if part else None for part in text.split(":")))
        chosen.indices(0)  # refuses a step of zero
        return chosen
    if all(map(_INTEGER.fullmatch, _items(text))):
        return [int(item) for item in _items(text)]
    return _items(text) if "," in text else text


def _step(text: str) -> str | dict[str, float]:
    name, equals, value = text.partition("=")
    return {name: float(value)} if equals else name


def _mapping(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError
    return value


def _numbers(text: str) -> list[float]:
    return [float(item) for item in _items(text)]


def _read(path: Path) -> Any:
    """An array from a .npy file, or the names on the lines of a text file."""
    import numpy as np

    try:
        if path.suffix == ".txt":
            lines = path.read_text(encoding="utf-8-sig").splitlines()
            return [line.strip() for line in lines if line.strip()]
        with path.open("rb") as file:
            return np.lib.format.read_array(file)
    except ValueError as error:
        raise click.ClickException(f"{path} cannot be read: {error}") from None


def keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that were given, as the library's keywords."""
    given = {name: value for name, value in flags.items() if value is not None and value != ()}
    if given.get("n_components") == "all":
        given["n_components"] = None
    return {name: _read(v) if isinstance(v, Path) else v for name, v in given.items()}


def files_named(flags: dict[str, Any]) -> list[str]:
    """The files that `keywords` reads."""
    return [str(value) for value in flags.values() if isinstance(value, Path)]


def _together(*options: Any) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


_COMPONENTS = _Parsed("k", _components, "a count, a share such as 0.95, all or auto")
_SELECTION = _Parsed("which", _selection, "a slice, a list, a column's name or a file")
_STEP = _Parsed("step", _step, "log1p, l2 or normalize_total=NUMBER")
NUMBERS = _Parsed("a,b,...", _numbers, "numbers with commas between them")

model = _together(
    click.option(
        "-k",
        "--n-components",
        type=_COMPONENTS,
        help="A count, a share of the variance such as 0.95, all, or auto (at most 50).",
    ),
    click.option("--solver", help="auto, covariance, incremental, krylov or gram."),
    click.option("--center/--no-center", default=None, help="Subtract the mean (the default)."),
    click.option("--scale/--no-scale", default=None, help="Give each feature unit variance."),
    click.option("--whiten/--no-whiten", default=None, help="Give the scores unit variance."),
    click.option("--clip", type=float, help="With --scale, limit standardised values to this."),
    click.option("--ddof", type=float, help="Variances divide by n minus this (default 1)."),
    click.option(
        "--features",
        type=_SELECTION,
        help="A slice (0:100), indices or names (a,b), a boolean column, a .npy or a .txt file.",
    ),
    click.option(
        "--feature-factor",
        type=click.Path(path_type=Path),
        help="A .npy file of numbers that multiply the centred, scaled features.",
    ),
    click.option(
        "--preprocess",
        type=_STEP,
        multiple=True,
        help="log1p, l2 or normalize_total=1e4. Repeat it for several steps, in order.",
    ),
    click.option("--missing", help="error, mean, drop_samples or drop_features."),
    click.option("--sketch-size", type=int, help="Directions that the incremental solver keeps."),
    click.option("--tol", type=float, help="The krylov solver's tolerance."),
    click.option("--max-passes", type=int, help="The krylov solver's limit on passes."),
    click.option("--random-state", type=int, help="The krylov solver's seed."),
    click.option("--precision", help="auto, or float64 to rule out float32 products."),
    click.option("--sample-weight", metavar="DATA", help="A file with a weight for each sample."),
)

reading = _together(
    click.option("--dataset", metavar="NAME", help="The array inside the file."),
    click.option(
        "--sample-axes",
        type=_Parsed("axes", _axes, "numbers or names"),
        help="The axes that index samples, by number or name: 0,1 or time.",
    ),
    click.option(
        "--samples",
        type=_SELECTION,
        help="A slice (::10), indices (3,5), a boolean column, or a .npy file.",
    ),
    click.option("--unwritten", help="For samples that have no chunks: error, fill or skip."),
    click.option(
        "--missing-values",
        type=NUMBERS,
        help="Stored values that mean missing, in place of the file's own; '' for none.",
    ),
    click.option("--join", help="exact, or override to allow other units or repeated times."),
    click.option(
        "--storage-options",
        type=_Parsed("json", _mapping, 'a JSON object such as {"anon": true}'),
        help="Options of a remote store.",
    ),
)

run = _together(
    click.option("--memory", metavar="SIZE", help="A ceiling for each process, such as 512MB."),
    click.option("-j", "--n-jobs", type=int, help="Local threads (default: all cores)."),
    click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster."),
)

progress = click.option(
    "--progress/--no-progress", default=None, help="Show a bar (default: on a terminal)."
)
overwrite = click.option("--overwrite", is_flag=True, help="Replace an existing output.")
state = click.option(
    "--state/--no-state", default=True, help="Save what merging needs (the default)."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
