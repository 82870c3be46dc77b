"""`dispatch-profiler compile`, from a checkout."""

from profiler.cli.launch import launch

if __name__ == "__main__":
    launch("compile")
