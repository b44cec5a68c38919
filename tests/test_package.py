"""The names that `ctxunits` itself gives."""

import subprocess
import sys

import pytest

import ctxunits

ENGINES = ["polars", "deltalake", "pyspark", "great_expectations"]
UNNEEDED = {
    "__name__": [*ENGINES, "torch", "numpy", "pydantic", "yaml"],
    "load_config": [*ENGINES, "torch", "pyarrow"],
    "build": ["torch", "pyspark", "great_expectations"],
    "train": [*ENGINES, "pydantic"],
    "ShardLoader": [*ENGINES, "pydantic", "ctxunits.model.training"],
    "Scorer": ["pyspark", "great_expectations", "ctxunits.jobs.build"],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", UNNEEDED)
def test_a_name_loads_only_what_it_needs(name):
    code = f"import sys; from ctxunits import {name}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not set(loaded) & set(UNNEEDED[name])


def test_each_name_is_listed_and_is_the_real_thing():
    assert set(ctxunits.__all__) <= set(dir(ctxunits))
    assert [getattr(ctxunits, name).__name__ for name in ctxunits.__all__] == ctxunits.__all__
    assert not hasattr(ctxunits, "trian")
