"""Sweeps: a grid of settings times seeds, each run an ordinary job."""
