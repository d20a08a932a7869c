"""The `streampca` command. Only `report` imports matplotlib, so that --help is quick."""

import atexit
import gc
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click
import numpy as np

from .. import api, estimator
from ..errors import OptionError, StreamPCAError, WriteError, needing
from ..estimator import StreamingPCA
from ..formats.item import Item
from ..model.files import is_model_file
from ..options import OPTIONS, Data, MapKeywords, PassKeywords, ReadOptions, RunOptions, pick
from ..outputs.display import printable
from ..outputs.writers import WRITERS
from ..sources.building import Request
from ..sources.designs import side_names
from ..sources.opening import open_source
from ..sources.source import Source
from ..storage.atomic import check_target, local_path, replacing
from ..storage.files import locate
from . import flags
from .printing import echo_arrays, echo_json, echo_model, echo_written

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

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, flags.with_scale_spelt_out(args))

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


def _open(data: Sequence[str], options: dict[str, Data], pca: StreamingPCA | None = None) -> Source:
    """The data, as a fit or as a model reads it. Takes what only opening needs out of `options`."""
    reading, run = (
        ReadOptions(**pick(options, ReadOptions)),
        RunOptions(**pick(options, RunOptions)),
    )
    for name in (*reading.of_opening(), "samples"):
        options.pop(name, None)
    expected = pca._seen.features.labels if pca else None
    request = Request(reading, expected, column_allowed=not pca, sides=side_names(run))
    return open_source(data[0] if len(data) == 1 else list(data), request)


def _writable(output: str, replace_existing: bool, inputs: Sequence[str]) -> Path:
    """Refuse now what would otherwise fail only once the work is done."""
    target = local_path(output, "--output")
    check_target(target, replace_existing, map(os.path.expanduser, inputs))
    folder = next(parent for parent in target.parents if parent.exists())
    try:
        with suppress(FileNotFoundError):
            target.stat()  # which fails for a name that is too long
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


@main.command()
@click.argument("data", nargs=-1, required=True)
@flags.as_json
@flags.of(*(name for name in OPTIONS if name not in ("progress", "checkpoint")))
def inspect(data: Sequence[str], as_json: bool, **given: Data) -> None:
    """List a file's arrays, the one that fit would use, and the plan.

    No pass is made over the data. For a model file, print its variances.
    """
    if len(data) == 1 and _is_model(data[0]):
        return echo_model(estimator.load(data[0]), None, as_json)
    options = flags.keywords(given)
    arrays = _arrays(data[0], options.get("storage_options"))
    if not as_json:
        echo_arrays(arrays)  # first, because it helps most when no plan can be made
    plan = None
    try:
        with _on_cluster(options):
            plan = api.plan(_open(data, options), **options)
    finally:
        if as_json:
            echo_json({"arrays": arrays, "plan": plan and asdict(plan)})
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
        for side in side_names(RunOptions(**pick(options, RunOptions))):
            with suppress(StreamPCAError):  # a column's name
                inputs += _open([side], {"storage_options": options.get("storage_options")}).paths()
        target = _writable(output, overwrite or _is_model(output), inputs)
    with _on_cluster(options):
        pca = api.fit(source, **options)
    if target:
        pca.save(target, state=state, overwrite=overwrite)
    echo_model(pca, target, as_json)


def _applying(method: str, what: str, text: str) -> None:
    """Add the command that streams the rows of one of a model's methods to a file."""

    @main.command(method, help=text)
    @click.argument("model")
    @click.argument("data", nargs=-1, required=True)
    @click.option(
        "-o", "--output", required=True, help=f"A path that ends in {', '.join(WRITERS)}."
    )
    @flags.overwrite
    @flags.as_json
    @flags.of(*MapKeywords.__annotations__)
    def apply(
        model: str, data: Sequence[str], output: str, overwrite: bool, as_json: bool, **given: Data
    ) -> None:
        pca, options = estimator.load(model), flags.keywords(given)
        target = _writable(output, overwrite, [model, *flags.files_named(given)])
        source = _open(data, options, pca)
        with _on_cluster(options):
            getattr(pca, method)(source, out=output, overwrite=overwrite, **options)
        shape = source.shape[0], pca.n_components_ if method == "transform" else source.shape[1]
        echo_written(target, as_json, f"{shape[0]:,} × {shape[1]:,} {what} to ", shape=shape)


_applying("transform", "scores", "Write the scores of DATA under a MODEL.")
_applying("reconstruct", "values", "Write DATA as the components of a MODEL give it back.")


@main.command()
@click.argument("model")
@click.option("-o", "--output", metavar="MODEL", required=True, help="The model file to write.")
@click.option("--estimate-rank", is_flag=True, help="Keep the components above the noise.")
@flags.overwrite
@flags.state
@flags.as_json
@flags.of("n_components", "whiten", "scale", "ddof", "feature_factor", runs=False)
def revise(
    model: str,
    output: str,
    estimate_rank: bool,
    overwrite: bool,
    state: bool,
    as_json: bool,
    **given: Data,
) -> None:
    """Make a model with other options from a MODEL, without reading the data."""
    target = _writable(output, overwrite or _is_model(output), [model, *flags.files_named(given)])
    if estimate_rank and given["n_components"] is not None:
        raise OptionError("give either -k or --estimate-rank")
    pca = estimator.load(model).with_options(**flags.keywords(given))
    if estimate_rank:
        if not (rank := pca.estimate_rank()):
            raise OptionError(f"no component of {model} stands above the noise")
        pca = pca.with_options(n_components=rank)
    pca.save(target, state=state, overwrite=overwrite)
    echo_model(pca, target, as_json)


@main.command()
@click.argument("model")
@click.option("-o", "--output", required=True, help="The NetCDF file to write.")
@click.option(
    "--scaling", type=click.Choice(["covariance", "correlation"]), help="Against the scores."
)
@flags.overwrite
@flags.as_json
def components(
    model: str, output: str, scaling: str | None, overwrite: bool, as_json: bool
) -> None:
    """Write the components of a MODEL with their coordinates, as NetCDF."""
    target = _writable(output, overwrite, [model])
    maps = estimator.load(model).components_labeled(scaling)
    stacked = [dim for dim in maps.dims if getattr(maps.indexes.get(dim), "nlevels", 1) > 1]
    with replacing(target) as draft:
        maps.reset_index(stacked).to_netcdf(draft)
    echo_written(target, as_json)


@main.command("variable-features")
@click.argument("data", nargs=-1, required=True)
@click.option("-n", "count", type=int, required=True, help="How many to choose.")
@click.option(
    "-o", "--output", required=True, help="A .npy file for the mask, for fit's --features."
)
@click.option("--flavor", type=click.Choice(["seurat", "seurat_v3"]), default="seurat")
@click.option("--groups", help="The column of batches, within which genes are ranked.")
@flags.overwrite
@flags.as_json
@flags.of("preprocess", *PassKeywords.__annotations__)
def variable_features(
    data: Sequence[str], count: int, output: str, overwrite: bool, as_json: bool, **given: Data
) -> None:
    """Choose the genes that vary most, as scanpy's highly_variable_genes does."""
    if not output.endswith(".npy"):
        raise OptionError(f"--output {output} must end in .npy")
    options = flags.keywords(given)
    source = _open(data, options)
    target = _writable(output, overwrite, [*source.paths(), *flags.files_named(given)])
    with _on_cluster(options):
        mask = api.variable_features(source, count, **options)
    with replacing(target) as draft, open(draft, "wb") as file:
        np.save(file, mask)
    echo_written(target, as_json, f"a mask of {mask.sum():,} features to ", count=int(mask.sum()))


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
    echo_model(pca, target, as_json)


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
    echo_written(target, as_json)
