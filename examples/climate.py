"""Tropical modes of sea surface temperature, from a NetCDF file a year to maps and time series."""

import tempfile
from pathlib import Path

import numpy as np
import xarray as xr

import streampca
from streampca import plot

READING = {"sel": {"lat": slice(-30, 30)}, "memory": "40MB"}


def write_years(folder, years=range(1961, 2021), step=1.0):
    """A seasonal cycle, a warming trend, two oscillations and noise. Land is missing."""
    rng = np.random.default_rng(0)
    lat = xr.DataArray(np.arange(90 - step / 2, -90, -step), dims="lat")
    lon = xr.DataArray(np.arange(0, 360, step), dims="lon")
    pacific = np.exp(-((lat / 12) ** 2) - ((lon - 230) / 50) ** 2)
    dipole = np.exp(-((lat / 15) ** 2) - ((lon - 75) / 20) ** 2) * (75 - lon) / 20
    ocean = np.hypot(lat - 5, lon - 25) > 22
    for year in years:
        months = xr.date_range(f"{year}-01-01", periods=12, freq="MS")
        age = xr.DataArray(year - years[0] + np.arange(12) / 12, {"time": months})
        cycle = 3 * np.sin(2 * np.pi * age) * np.sin(np.deg2rad(lat))
        sst = cycle + 28 * np.cos(np.deg2rad(lat)) + 0.02 * age
        sst = (
            sst + (np.sin(age * 1.7) + np.sin(age * 1.1)) * pacific + 2 * np.sin(age * 2.9) * dipole
        )
        sst = (sst + 0.3 * rng.standard_normal(sst.shape, np.float32)).where(ocean)
        sst = sst.astype(np.float32).rename("sst").assign_attrs(units="degC")
        sst.coords["lat"] = lat.assign_attrs(units="degrees_north")
        sst.coords["lon"] = lon.assign_attrs(units="degrees_east")
        sst.to_netcdf(Path(folder, f"sst_{year}.nc"))


def analyse(folder):
    """The EOFs of the detrended monthly anomalies, and the file of their time series."""
    files = str(Path(folder, "sst_*.nc"))
    pca = streampca.fit(
        files, 6, groups="time.month", covariates="time", feature_factor="coslat", **READING
    )
    return pca, pca.transform(files, out=Path(folder, "pcs.nc"), **READING)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_years(folder)
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
        pca, series = analyse(folder)
        plot.scree(pca, n_effective=60).savefig("climate_scree.png")
        plot.modes(pca, series, [0, 1]).savefig("climate_modes.png")
    print(f"{size / 1e6:.0f} MB of files under a ceiling of {READING['memory']}")
    print("Share of variance:", pca.explained_variance_ratio_.round(3))
    first = pca.components_labeled(scaling="covariance")[0]
    peak = first.isel(first.argmax(...))
    print(f"The first mode reaches {peak:.1f} {peak.units} at longitude {peak['lon']:g}")
    print("Wrote climate_scree.png and climate_modes.png")
