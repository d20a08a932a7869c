"""The library's options as command-line flags. The library has their defaults and checks them."""

import json
import re
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import click
import numpy as np

from ..options import CHOICES, OPTIONS, TYPES, Data

# Text files of names: ours, and those of PLINK's --keep, --extract and --indep-pairwise.
_LISTS = (".txt", ".keep", ".id", ".fam", ".psam", ".extract", ".snplist", ".prune.in")
_SCALES = {"yes": True, "no": False, "poisson": "poisson", "binomial": "binomial"}
_REPEATED = ("preprocess", "sel", "dataset", "ids", "covariates")
_INTEGER = re.compile(r"-?\d+")


class _Parsed(click.ParamType):
    def __init__(self, name: str, parse: Callable[[str], object], wanted: str) -> None:
        self.name, self.parse, self.wanted = name, parse, wanted

    def convert(self, value: object, param: Any, ctx: click.Context | None) -> object:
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


def _selection(text: str) -> object:
    if text.endswith((".npy", *_LISTS)):
        return Path(text)
    if re.fullmatch(r"(-?\d+)?(:(-?\d+)?){1,2}", text):
        chosen = slice(*(int(part) if part else None for part in text.split(":")))
        chosen.indices(0)  # refuses a step of zero
        return chosen
    if all(map(_INTEGER.fullmatch, _items(text))):
        return [int(item) for item in _items(text)]
    return _items(text) if "," in text else text


def _step(text: str) -> str | dict[str, str | float]:
    name, equals, value = text.partition("=")
    return {name: value if value == "median" else float(value)} if equals else name


def _labels(text: str) -> tuple[str, object]:
    """Labels stay text, since only their coordinate can tell a year from a number."""
    name, labels = text.split("=", 1)
    if ".." in labels or (labels.count(":") == 1 and not re.search(r"\d[T ]\d", labels)):
        first, last = labels.split(".." if ".." in labels else ":")
        return name, slice(first or None, last or None)
    return name, _items(labels) if "," in labels else labels


def with_scale_spelt_out(args: list[str]) -> list[str]:
    """--scale takes a value only if one follows, so that it cannot swallow a path."""
    spelt = {"--scale": "--scale=yes", "--no-scale": "--scale=no"}
    pairs = zip(args, [*args[1:], ""], strict=False)
    return [
        arg if arg == "--scale" and then in _SCALES else spelt.get(arg, arg) for arg, then in pairs
    ]


def _mapping(text: str) -> dict[str, object]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError
    return value


def _numbers(text: str) -> list[float]:
    return [float(item) for item in _items(text)]


def _read(path: Path) -> object:
    """An array from a .npy file, or the names on the lines of a text file."""
    try:
        if path.name.endswith(_LISTS):
            lines = path.read_text(encoding="utf-8-sig").splitlines()
            names = [line.strip() for line in lines if line.strip()]
            heading = names[0].split()[0] if names else ""
            if heading == "#IID":
                return [line.split()[0] for line in names[1:]]
            return names[1:] if heading == "#FID" else names
        with path.open("rb") as file:
            return np.lib.format.read_array(file)
    except ValueError as error:
        raise click.ClickException(f"{path} cannot be read: {error}") from None


def keywords(flags: dict[str, Data]) -> dict[str, Data]:
    """The flags that were given, as the library's keywords."""
    given = {name: value for name, value in flags.items() if value is not None and value != ()}
    if given.get("n_components") == "all":
        given["n_components"] = None
    if "sel" in given:
        given["sel"] = dict(given["sel"])
    if "scale" in given:
        given["scale"] = _SCALES[given["scale"]]
    if len(given.get("dataset", ())) == 1:
        (given["dataset"],) = given["dataset"]
    return {name: _read(v) if isinstance(v, Path) else v for name, v in given.items()}


def files_named(flags: dict[str, Data]) -> list[str]:
    """The files that `keywords` reads."""
    return [str(value) for value in flags.values() if isinstance(value, Path)]


NUMBERS = _Parsed("a,b,...", _numbers, "numbers with commas between them")
_SELECTION = _Parsed("which", _selection, "a slice, a list, a column's name or a file")
_SHORT = {"n_components": ["-k"], "n_jobs": ["-j"]}
_NUMBER_TYPES: dict[object, type] = {int: int, int | None: int, float: float, float | None: float}

# How the options that are neither plain text nor a number are spelt.
_SPELLINGS: dict[str, click.ParamType] = {
    "n_components": _Parsed("k", _components, "a count, a share such as 0.95, all or auto"),
    "features": _SELECTION,
    "samples": _SELECTION,
    "feature_factor": _Parsed(
        "factor", lambda t: t if t == "coslat" else Path(t), "coslat or a .npy file"
    ),
    "scale": click.Choice(list(_SCALES)),
    "sel": _Parsed("name=labels", _labels, "a label, a list or a range, as in lat=-30:30"),
    "groups": _Parsed("column", str, "a name such as batch or time.month, or a path"),
    "covariates": _Parsed("column", str, "a name or a path"),
    "preprocess": _Parsed("step", _step, "log1p, l2 or normalize_total=NUMBER or =median"),
    "sample_axes": _Parsed("axes", _axes, "numbers or names, such as 0,1 or time"),
    "missing_values": NUMBERS,
    "memory": _Parsed("size", str, "bytes, or a size such as 512MB"),
    "sample_weight": _Parsed("data", str, "a column's name, or the path of a 1-D array"),
    "storage_options": _Parsed("json", _mapping, 'a JSON object such as {"anon": true}'),
}


def _flag[Command: Callable[..., object]](name: str) -> Callable[[Command], Command]:
    flag, text = "--" + name.replace("_", "-"), OPTIONS[name].help
    if name == "progress" or TYPES[name] is bool:
        return click.option(f"{flag}/--no-{flag[2:]}", default=None, help=text)
    kind = _SPELLINGS.get(name) or _NUMBER_TYPES.get(TYPES[name])
    if isinstance(kind, _Parsed):
        text += f" Give {kind.wanted}."
    elif name == "scale":
        text += " Alone, it means yes."
    elif name in CHOICES:
        text += f" One of {', '.join(map(str, CHOICES[name]))}."
    repeats = name in _REPEATED
    text += " May be repeated." * repeats
    return click.option(*_SHORT.get(name, ()), flag, type=kind, multiple=repeats, help=text)


def of[Command: Callable[..., object]](
    *names: str, runs: bool = True
) -> Callable[[Command], Command]:
    """A flag for each of some options. A cluster is named by its scheduler's address."""
    flags = [_flag(name) for name in names if name not in ("client", "device")]
    if runs:
        flags.append(
            click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
        )
    return lambda command: reduce(lambda inner, flag: flag(inner), reversed(flags), command)


overwrite = click.option("--overwrite", is_flag=True, help="Replace an existing output.")
state = click.option(
    "--state/--no-state", default=True, help="Save what merging needs (the default)."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
