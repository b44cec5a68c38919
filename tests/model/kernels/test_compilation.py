import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ctxunits.model.kernels

pytestmark = pytest.mark.kernels

# What a block may use. The sm_80 builds also serve sm_86 and sm_89 cards, which have the least.
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}


def launched_kernels():
    sources = Path(ctxunits.model.kernels.__file__).parent.glob("*/fused.py")
    return {
        name for path in sources for name in re.findall(r"wrap_triton\((\w+)", path.read_text())
    }


def test_every_configuration_compiles_for_sm_80_and_sm_90():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, str(Path(__file__).with_name("ahead_of_time.py"))]
    builds = {
        gpu: subprocess.Popen([*command, str(gpu)], env=environment, stdout=subprocess.PIPE)
        for gpu in SHARED_MEMORY
    }
    outputs = {gpu: build.communicate()[0] for gpu, build in builds.items()}
    assert [build.returncode for build in builds.values()] == [0, 0]
    for gpu, output in outputs.items():
        built = json.loads(output)
        assert {name for name, _ in built} == launched_kernels()
        assert [(name, shared) for name, shared in built if shared > SHARED_MEMORY[gpu]] == []
