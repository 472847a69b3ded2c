"""The GPU back end. Only `device` and `trainer` import CuPy; planning needs no GPU."""
