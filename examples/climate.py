"""Empirical orthogonal functions of sea surface temperature, stored as a NetCDF file a year."""

import tempfile
from pathlib import Path

import numpy as np
import xarray as xr

import streampca


def write_years(folder, years=range(2000, 2008)):
    """A seasonal cycle, an equatorial oscillation, a polar trend and noise. Land is missing."""
    rng = np.random.default_rng(0)
    lat = xr.DataArray(np.arange(-75.0, 76, 10), dims="lat")
    lon = xr.DataArray(np.arange(0.0, 360, 15), dims="lon")
    equatorial = np.exp(-((lat / 20) ** 2) - ((lon - 210) / 50) ** 2)
    land = (abs(lat - 30) < 30) & (abs(lon - 60) < 50)
    for year in years:
        months = xr.date_range(f"{year}-01-01", periods=12, freq="MS")
        age = xr.DataArray(year - years[0] + np.arange(12) / 12, {"time": months})
        sst = (
            3 * np.sin(2 * np.pi * age) * np.sin(np.deg2rad(lat))
            + 28 * np.cos(np.deg2rad(lat))
            + 2 * np.sin(2 * np.pi * age / 3.7) * equatorial
            + 0.2 * age * (lat / 75) ** 2
        )
        sst = (sst + rng.normal(0, 0.2, sst.shape)).where(~land).assign_coords(lat=lat, lon=lon)
        sst.rename("sst").to_netcdf(Path(folder, f"sst_{year}.nc"))


def analyse(folder):
    """The model, its maps and its time series. Land is left out without being asked."""
    files = sorted(Path(folder).glob("sst_*.nc"))
    with xr.open_mfdataset(files) as data:
        sst = data["sst"]
        # Only the twelve monthly means are held in memory; the anomalies stay lazy.
        monthly = sst.groupby("time.month").mean().compute()
        anomalies = sst - monthly.chunk().sel(month=sst["time.month"]).chunk(time=12)
        weights = np.sqrt(np.cos(np.deg2rad(sst["lat"])).clip(0))
        pca = streampca.fit(anomalies, 4, feature_factor=weights)
        return pca, pca.components_labeled(), pca.transform(anomalies, labeled=True).compute()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_years(folder)
        pca, maps, series = analyse(folder)
    print(f"{series.sizes['time']} months, {pca.feature_mask_.sum()} ocean points")
    print("Share of variance:", pca.explained_variance_ratio_.round(3))
    peak = maps[0].isel(maps[0].argmax(...))  # maps[0].plot() draws it
    print(f"The first EOF peaks at latitude {peak['lat']:g}, longitude {peak['lon']:g}")
