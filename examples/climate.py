"""Tropical modes of sea surface temperature, from NetCDF files to maps and time series."""

import tempfile
from pathlib import Path

import numpy as np
import xarray as xr

import streampca
from streampca import plot

READING = {"sel": {"lat": slice(-30, 30)}, "memory": "40MB"}


def write_decades(folder, years=range(1860, 2020, 10), step=1.5):
    """A seasonal cycle, a warming trend, two oscillations, weather and noise. Land is missing."""
    rng = np.random.default_rng(0)
    grid = {
        "lat": ("lat", np.arange(90 - step / 2, -90, -step), {"units": "degrees_north"}),
        "lon": ("lon", np.arange(0, 360, step), {"units": "degrees_east"}),
    }
    lat, lon = np.meshgrid(grid["lat"][1], grid["lon"][1], indexing="ij")
    patterns = [
        28 * np.cos(np.deg2rad(lat)),
        3 * np.sin(np.deg2rad(lat)),
        np.full(lat.shape, 0.01),
        np.exp(-((lat / 12) ** 2) - ((lon - 230) / 50) ** 2),
        np.exp(-((lat / 15) ** 2) - ((lon - 75) / 20) ** 2) * (75 - lon) / 10,
        *(0.2 / wave * np.sin(np.deg2rad(wave * (lon + 2 * lat))) for wave in range(2, 14)),
    ]
    patterns = np.where(np.hypot(lat - 5, lon - 25) > 22, patterns, np.nan).astype(np.float32)
    for year in years:
        age = year - years[0] + np.arange(120) / 12
        known = [np.ones(120), np.sin(2 * np.pi * age), age]
        modes = [np.sin(1.7 * age) + np.sin(1.1 * age), np.sin(0.4 * age)]
        series = np.float32([*known, *modes, *rng.standard_normal((12, 120))])
        sst = np.tensordot(series.T, patterns, 1)
        sst += 0.1 * rng.standard_normal(sst.shape, np.float32)
        coords = {"time": xr.date_range(f"{year}-01-01", periods=120, freq="MS"), **grid}
        field = xr.DataArray(sst, coords, ("time", "lat", "lon"), "sst", {"units": "degC"})
        field.to_netcdf(Path(folder, f"sst_{year}.nc"))


def analyse(folder):
    """The EOFs of the detrended monthly anomalies, and the file of their time series."""
    files = str(Path(folder, "sst_*.nc"))
    pca = streampca.fit(
        files, 6, groups="time.month", covariates="time", feature_factor="coslat", **READING
    )
    return pca, pca.transform(files, out=Path(folder, "pcs.nc"), **READING)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_decades(folder)
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
        pca, series = analyse(folder)
        plot.scree(pca, n_effective=160).savefig("climate_scree.png")
        plot.modes(pca, series, [0, 1]).savefig("climate_modes.png")
    print(f"{size / 1e6:.0f} MB of files under a ceiling of {READING['memory']}")
    print("Share of variance:", pca.explained_variance_ratio_.round(3))
    first = pca.components_labeled(scaling="covariance")[0]
    peak = first.isel(first.argmax(...))
    print(f"The first mode reaches {peak:.1f} {peak.units} at longitude {peak['lon']:g}")
    print("Wrote climate_scree.png and climate_modes.png")
