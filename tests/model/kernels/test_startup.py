import pytest
import torch

from ctxunits.model.kernels import backend, startup, use_kernels
from ctxunits.model.kernels.moe import fused
from ctxunits.schemas.errors import ConfigError

pytestmark = pytest.mark.kernels
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def unchecked():
    startup._check_triton.cache_clear()
    with backend.chosen("auto"):
        yield


def test_triton_is_the_default_on_cuda_alone():
    assert backend.uses_triton(torch.device("cuda"))
    assert not backend.uses_triton(torch.device("cpu"))


def test_sound_kernels_pass_the_check():
    use_kernels("triton", DEVICE)
    assert backend.uses_triton(DEVICE)


def test_a_wrong_kernel_is_an_error_that_names_the_way_out(monkeypatch):
    sound = fused.fused_experts
    monkeypatch.setattr(fused, "fused_experts", lambda *inputs: sound(*inputs).roll(1, 0))
    with pytest.raises(ConfigError, match=r"dense MoE differs.*--kernels torch"):
        use_kernels("triton", DEVICE)
