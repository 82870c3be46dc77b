"""Compiling and measuring on a Dask cluster. Nothing else imports Dask."""
