"""Where things are compiled and measured: this machine, or a Dask cluster."""
