"""Zarr v2 and v3."""

METADATA_FILES = ("zarr.json", ".zarray", ".zgroup")
