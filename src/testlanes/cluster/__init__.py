"""Runs units on Dask workers, with the same `execute` package as on one machine."""
