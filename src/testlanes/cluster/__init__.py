"""The same execution, on Dask workers."""
