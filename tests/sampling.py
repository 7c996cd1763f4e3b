"""Test parameters of which the default run takes a sample."""

import pytest


def sample_parameters(values, *default_values):
    """Return `values` as parameters, with all but `default_values` marked `exhaustive`."""
    values = list(values)
    assert all(value in values for value in default_values)
    return [
        pytest.param(
            *(value if isinstance(value, tuple) else [value]),
            marks=() if value in default_values else pytest.mark.exhaustive,
        )
        for value in values
    ]
