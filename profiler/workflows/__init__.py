"""One file or folder a job. The commands and the Python API call these."""
