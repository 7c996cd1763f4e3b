"""The store format, as specified in docs/format.md: the manifest, and Zarr and Parquet layouts."""
