"""The ingest pipeline, and the executors that run it in this process or on Dask."""
