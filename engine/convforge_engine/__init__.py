"""Trains convolutional networks on a GPU or a CPU. Knows no HTTP, database or queue."""
