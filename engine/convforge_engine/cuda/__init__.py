"""The GPU back end. Only `device` imports CuPy; planning and compiling need no GPU."""
