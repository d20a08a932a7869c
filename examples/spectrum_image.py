"""Denoising an X-ray spectrum image that has a few counts in each pixel's brightest channels."""

import tempfile
from pathlib import Path

import h5py
import numpy as np
import zarr
from matplotlib.figure import Figure

import streampca
from streampca import plot

MEMORY = "24MB"
ENERGY = 0.02 * np.arange(1, 513)  # keV
LINES = [(1.49,), (0.52, 4.51, 4.93), (0.71, 6.40, 7.06)]  # aluminium, titania and iron


def expected_counts(y, x):
    """Grains of two phases in a matrix, at positions from 0 to 1, over a common background."""
    grains = np.sin(13 * x + 2 * np.sin(7 * y)) * np.sin(11 * y)
    titania, iron = (1 / (1 + np.exp(20 * (0.4 - side * grains))) for side in (1, -1))
    peaks = [sum(np.exp(-(((ENERGY - at) / 0.08) ** 2)) for at in phase) for phase in LINES]
    shares = np.stack([1 - titania - iron, titania, iron], axis=-1)
    return shares @ (4 * np.array(peaks) + 0.3 * np.exp(-ENERGY / 5))


def write_scan(path, size=320):
    """In HyperSpy's layout, whose `navigate` marks the axes that index spectra."""
    rng, places = np.random.default_rng(0), np.arange(size) / size
    axes = [("y", "nm", 0.0, 2.0), ("x", "nm", 0.0, 2.0), ("Energy", "keV", ENERGY[0], 0.02)]
    with h5py.File(path, "w") as file:
        signal = file.create_group("Experiments/EDS")
        shape = (size, size, len(ENERGY))
        counts = signal.create_dataset("data", shape, np.uint16, chunks=(1, *shape[1:]))
        for row, y in enumerate(places):
            counts[row] = rng.poisson(expected_counts(y, places))
        for number, axis in enumerate(axes):
            attrs = dict(zip(("name", "units", "offset", "scale"), axis, strict=True))
            signal.create_group(f"axis-{number}").attrs.update(attrs, navigate=number < 2)


def denoise(scan, out):
    """The model with all its components, and the one with those that stand above the noise."""
    pca = streampca.fit(scan, scale="poisson", center=False, memory=MEMORY)
    signal = pca.with_options(n_components=pca.estimate_rank())
    signal.reconstruct(scan, out=out, memory=MEMORY)
    return pca, signal


def draw_pixel(scan, clean):
    figure = Figure(figsize=(8, 3), layout="constrained")
    ax = figure.subplots(subplot_kw={"xlabel": "Energy (keV)", "ylabel": "counts"})
    with h5py.File(scan) as file:
        ax.plot(ENERGY, file["Experiments/EDS/data"][40, 20], color="0.7", label="measured")
    ax.plot(ENERGY, zarr.open_array(clean, mode="r")[40, 20], label="reconstructed")
    ax.legend()
    return figure


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        scan, clean, scores = (Path(folder, name) for name in ("eds.hspy", "clean.zarr", "pcs.nc"))
        write_scan(scan)
        pca, signal = denoise(scan, clean)
        signal.transform(scan, out=scores, memory=MEMORY)
        plot.scree(pca, log=True).savefig("spectra_scree.png")
        plot.modes(signal, scores).savefig("spectra_modes.png")
        draw_pixel(scan, clean).savefig("spectra_pixel.png")
        print(f"{scan.stat().st_size / 1e6:.0f} MB of counts under a ceiling of {MEMORY}")
    print(f"{signal.n_components_} components stand above the noise")
    print("Wrote spectra_scree.png, spectra_modes.png and spectra_pixel.png")
