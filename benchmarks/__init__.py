"""Every published figure comes from a command here: run `python -m benchmarks.NAME`."""
