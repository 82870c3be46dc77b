"""The functions that `profiler` exports. Each gathers its arguments and calls one workflow."""
