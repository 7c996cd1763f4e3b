"""`SandboxedStore` validates the SQL conditions of every query method."""

import inspect

import pytest

import saeml
from saeml.api.sandbox import SandboxedStore

CONDITION_PARAMETERS = [
    (method_name, parameter_name)
    for method_name, method in inspect.getmembers(SandboxedStore, inspect.isfunction)
    for parameter_name in inspect.signature(method).parameters
    if parameter_name in ("where", "left", "right", "comparisons") and method_name[0] != "_"
]


@pytest.mark.parametrize(("method_name", "parameter_name"), CONDITION_PARAMETERS)
def test_query_condition_with_table_function_raises(reference_store, method_name, parameter_name):
    condition = "EXISTS (FROM duckdb_settings())"
    method = getattr(reference_store.store.confined(), method_name)
    value = {"name": ("true", condition)} if parameter_name == "comparisons" else condition
    signature = inspect.signature(method)
    arguments = {
        name: {} if name == "comparisons" else "true"
        for name, parameter in signature.parameters.items()
        if parameter.default is parameter.empty
    } | {parameter_name: value}
    bound = signature.bind(**arguments)
    for args, kwargs in (((), arguments), (bound.args, bound.kwargs)):
        with pytest.raises(saeml.SaedbError, match="duckdb_settings is not allowed"):
            method(*args, **kwargs)
