"""The `streampca` command. Only `report` imports matplotlib, so that --help is quick."""

import atexit
import gc
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from .. import api, estimator
from ..errors import OptionError, StreamPCAError, WriteError, needing
from ..estimator import StreamingPCA
from ..formats.item import Item
from ..model.files import is_model_file
from ..options import OPTIONS, Data, PassKeywords, ReadKeywords
from ..outputs.display import printable, summary, variance_rows
from ..storage.atomic import check_target, local_path
from ..storage.files import locate
from . import flags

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
_KEYWORD = re.compile(r"(?<![^\s(])([a-z_]+)=(True\b|\([\d, ]+\)|(?=[\s:;,.]|$))?")


def _in_flags(message: str) -> str:
    """The library's advice, with its keywords spelt as flags."""
    known = {option.name for option in fit.params if isinstance(option, click.Option)}

    def as_flag(match: re.Match[str]) -> str:
        if match[1] not in known:
            return match[0]
        flag = "--" + match[1].replace("_", "-")
        if match[2] in ("True", ""):
            return flag
        return f"{flag} {re.sub(r'[() ]', '', match[2] or '')}"

    return _KEYWORD.sub(as_flag, message)


class _Command(click.Group):
    """Ends on a user's mistake with one line on stderr."""

    def main(self, *args: Any, **settings: Any) -> None:  # type: ignore[override]
        atexit.register(gc.freeze)  # a last collection over numba's modules is slow and useless
        try:
            sys.exit(super().main(*args, **{**settings, "standalone_mode": False}))
        except click.Abort:
            message, status = "interrupted", 130
        except click.ClickException as error:
            message, status = error.format_message(), error.exit_code
        except (StreamPCAError, OSError) as error:
            message, status = _in_flags(str(error)), 1
        click.echo(f"streampca: {printable(message)}", err=True)
        sys.exit(status)


@click.group(
    cls=_Command,
    invoke_without_command=True,
    subcommand_metavar="COMMAND ...",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="streampca", message="streampca %(version)s")
@click.pass_context
def main(context: click.Context) -> None:
    """PCA of data larger than memory.

    \b
      streampca fit data.zarr -k 20 -o model.h5
      streampca transform model.h5 data.zarr -o scores.zarr
    """
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def _echo_table(rows: Sequence[Sequence[str]], align: str) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (f"{cell:{align}{width}}" for cell, width in zip(row, widths, strict=True))
        click.echo("  ".join(padded).rstrip())


def _echo_json(result: dict[str, object]) -> None:
    click.echo(json.dumps(result, indent=2, default=lambda array: array.tolist()))


def _echo_written(path: Path, as_json: bool, what: str = "", **facts: object) -> None:
    if as_json:
        _echo_json({"output": str(path), **facts})
    else:
        click.echo(f"wrote {what}{printable(path)}")


def _echo_model(pca: StreamingPCA, output: Path | None, as_json: bool) -> None:
    if as_json:
        result = {name: getattr(pca, f"{name}_") for name in _RESULTS}
        _echo_json({**result, "info": asdict(pca.info_), "output": output and str(output)})
        return
    _echo_table(variance_rows(pca), ">")
    click.echo(f"\n{summary(pca)}")
    if output:
        click.echo(f"wrote {printable(output)}")


@contextmanager
def _on_cluster(options: dict[str, Data]) -> Iterator[None]:
    """Turn the scheduler's address among `options` into a client, for as long as this lasts."""
    if (address := options.pop("scheduler", None)) is None:
        yield
        return
    with needing("distributed", "--scheduler needs Dask's distributed"):
        from distributed import Client
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError, ImportError) as error:
        raise OptionError(f"--scheduler {address} cannot be reached: {error}") from None
    options["client"] = client
    with client:
        yield


def _open(data: Sequence[str], options: dict[str, Data]) -> Data:
    """Takes the reading's keywords out of `options`, except the store's: weights need it too."""
    reading = {name: options.pop(name) for name in ReadKeywords.__annotations__ if name in options}
    if "storage_options" in reading:
        options["storage_options"] = reading["storage_options"]
    return api.open(data[0] if len(data) == 1 else list(data), **reading)


def _writable(output: str, replace_existing: bool, inputs: Sequence[str]) -> Path:
    """Refuse now what would otherwise fail only once the work is done."""
    target = local_path(output, "--output")
    check_target(target, replace_existing, map(os.path.expanduser, inputs))
    folder = next(parent for parent in target.parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise WriteError(f"{target} cannot be written: {folder}: {error.strerror}") from None
    return target


def _is_model(path: str) -> bool:
    return is_model_file(Path(os.path.expanduser(path)))


def _arrays(data: str, storage_options: Mapping[str, object] | None) -> list[dict[str, Any]]:
    """The arrays of a file, or of the first that a glob matches."""
    with Item(locate(data, storage_options)[0], "", data) as item:
        return [
            {"name": n.path or "/", "shape": n.shape, "dtype": str(n.dtype), "dims": n.dims}
            for n in (item.tree[0].walk() if item.tree else ())
            if n.shape is not None
        ]


def _echo_arrays(arrays: list[dict[str, Any]]) -> None:
    rows = [("array", "shape", "dtype", "axes")]
    for array in arrays[:SHOWN_ARRAYS]:
        shape = " × ".join(f"{size:,}" for size in array["shape"]) or "scalar"
        rows.append((array["name"], shape, array["dtype"], ", ".join(array["dims"] or ())))
    _echo_table([row[: 3 + any(array["dims"] for array in arrays)] for row in rows], "<")
    if len(arrays) > SHOWN_ARRAYS:
        click.echo(f"and {len(arrays) - SHOWN_ARRAYS:,} more, which --json lists")


@main.command()
@click.argument("data", nargs=-1, required=True)
@flags.as_json
@flags.of(*(name for name in OPTIONS if name not in ("progress", "checkpoint")))
def inspect(data: Sequence[str], as_json: bool, **given: Data) -> None:
    """List a file's arrays, the one that fit would use, and the plan.

    No pass is made over the data. For a model file, print its variances.
    """
    if len(data) == 1 and _is_model(data[0]):
        return _echo_model(estimator.load(data[0]), None, as_json)
    options = flags.keywords(given)
    arrays = _arrays(data[0], options.get("storage_options"))
    if not as_json:
        _echo_arrays(arrays)  # first, because it helps most when no plan can be made
    plan = None
    try:
        with _on_cluster(options):
            plan = api.plan(_open(data, options), **options)
    finally:
        if as_json:
            _echo_json({"arrays": arrays, "plan": plan and asdict(plan)})
    if not as_json:
        click.echo(f"\n{replace(plan, data=printable(plan.data))}")


@main.command()
@click.argument("data", nargs=-1, required=True)
@click.option("-o", "--output", metavar="MODEL", help="The model file to write.")
@flags.overwrite
@flags.state
@flags.as_json
@flags.of(*OPTIONS)
def fit(
    data: Sequence[str],
    output: str | None,
    overwrite: bool,
    state: bool,
    as_json: bool,
    **given: Data,
) -> None:
    """Fit a model, and print its variances.

    DATA is one or more paths, URLs or globs, stacked by samples.
    """
    options = flags.keywords(given)
    source, target = _open(data, options), None
    if output is not None:
        inputs = [*source.paths(), *flags.files_named(given)]
        if weights := options.get("sample_weight"):
            inputs += _open([weights], dict(options)).paths()
        target = _writable(output, overwrite or _is_model(output), inputs)
    with _on_cluster(options):
        pca = api.fit(source, **options)
    if target:
        pca.save(target, state=state, overwrite=overwrite)
    _echo_model(pca, target, as_json)


@main.command()
@click.argument("model")
@click.argument("data", nargs=-1, required=True)
@click.option("-o", "--output", metavar="SCORES", required=True, help="A .zarr, .h5 or .npy path.")
@flags.overwrite
@flags.as_json
@flags.of(*PassKeywords.__annotations__)
def transform(
    model: str, data: Sequence[str], output: str, overwrite: bool, as_json: bool, **given: Data
) -> None:
    """Write the scores of DATA under a MODEL."""
    pca, options = estimator.load(model), flags.keywords(given)
    target = _writable(output, overwrite, [model, *flags.files_named(given)])
    with _on_cluster(options):
        stacked = data[0] if len(data) == 1 else list(data)
        pca.transform(stacked, out=output, overwrite=overwrite, **options)
    rows, columns = api.open(target).shape
    _echo_written(target, as_json, f"{rows:,} × {columns:,} scores to ", shape=[rows, columns])


@main.command()
@click.argument("models", nargs=-1, required=True)
@click.option("-o", "--output", metavar="MODEL", required=True, help="The model file to write.")
@click.option("--weights", type=flags.NUMBERS, help="A factor on each model's sample weights.")
@flags.overwrite
@flags.state
@flags.as_json
def merge(
    models: Sequence[str],
    output: str,
    weights: list[float] | None,
    overwrite: bool,
    state: bool,
    as_json: bool,
) -> None:
    """Combine MODELS, files or globs, into the model of all their rows."""
    paths = [location.name for model in models for location in locate(model, None)]
    target = _writable(output, overwrite or _is_model(output), paths)
    pca = estimator.merge([estimator.load(path) for path in paths], weights)
    pca.save(target, state=state, overwrite=overwrite)
    _echo_model(pca, target, as_json)


@main.command()
@click.argument("model")
@click.option("-o", "--output", metavar="PAGE", required=True, help="The HTML file to write.")
@click.option("--scores", metavar="DATA", help="Scores from transform, to draw as well.")
@click.option("--data", metavar="DATA", help="What was transformed, for labels that --scores lack.")
@click.option("--color", metavar="NAME", help="A coordinate or column to colour the scores by.")
@click.option("--title", help="The page's heading (default: the model file's name).")
@flags.overwrite
@flags.as_json
def report(
    model: str, output: str, title: str | None, overwrite: bool, as_json: bool, **drawn: str | None
) -> None:
    """Describe a MODEL on one self-contained HTML page."""
    from ..report import write

    pca = estimator.load(model)
    target = _writable(output, True, [model])  # `write` knows which files it may replace
    write(pca, target, title=title or Path(model).name, overwrite=overwrite, **drawn)
    _echo_written(target, as_json)
