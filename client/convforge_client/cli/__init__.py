"""The `convforge` command."""
