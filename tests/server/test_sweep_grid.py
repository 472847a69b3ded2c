"""A small request cannot ask for a huge answer."""

import pytest

from convforge_engine.spec import MAX_BLOCKS, Conv
from convforge_server.errors import InvalidError
from convforge_server.sweeps.grid import spelled_out
from convforge_server.sweeps.records import SweepSpec


def test_a_long_value_is_refused_even_where_no_job_would_hold_it():
    replaced = {"optimizer": [{"name": "x" * 500_000}], "optimizer.name": ["sgd"]}
    with pytest.raises(InvalidError, match="characters at most"):
        spelled_out(SweepSpec(job={"dataset": "digits"}, grid=replaced, seeds=20_000))


def test_the_largest_models_fit_in_a_grid():
    models = [[Conv(filters=filters).model_dump()] * MAX_BLOCKS for filters in range(1000, 1024)]
    spec, seeds = spelled_out(SweepSpec(job={"dataset": "digits"}, grid={"model": models}))
    assert (spec.grid["model"], seeds) == (models, [1])
