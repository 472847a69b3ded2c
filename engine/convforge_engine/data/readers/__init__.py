"""A reader for each way of giving images their labels."""
