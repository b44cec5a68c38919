"""What can be checked of a graph with no compiler. The tests of `export` compile bundles."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ctxunits.model.export import compiler
from ctxunits.model.export.inputs import flatten_inputs
from ctxunits.model.kernels import backend
from tests.model.networks.samples import RICH, make_network, rich_batch

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
ROOT = Path(__file__).parents[3]


def operators(program):
    modules = (m for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule))
    return {str(node.target) for module in modules for node in module.graph.nodes}


def test_large_products_go_to_onednn_with_the_same_scores():
    network, batch = make_network("unicon", expert_size=8192, blocks=1).eval(), rich_batch()
    program, _ = compiler.trace(network, RICH, CPU)
    by_onednn = any("mkldnn" in name for name in operators(program))
    assert by_onednn == torch.backends.mkldnn.is_available()
    with torch.no_grad():
        found = program.module(check_guards=False)(list(flatten_inputs(batch, RICH).values()))
        torch.testing.assert_close(list(found), list(network(batch)), atol=1e-4, rtol=0)


def test_the_graph_for_a_gpu_is_traced_through_the_triton_operators():
    """In a process of its own, since Triton's interpreter would run the kernels."""
    command = [sys.executable, "-m", "tests.model.export.test_compiler"]
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = ("segment_attention", "dense_experts", "pool_units", "choose_units", "gather_units")
    assert {f"ctxunits.{name}.default" for name in kernels} <= set(done.stdout.split())


if __name__ == "__main__":
    backend.choose("triton")
    compiler.mixed_precision = lambda _: torch.autocast("cpu")
    print(*operators(compiler.trace(make_network("unicon"), RICH, CPU)[0]))
