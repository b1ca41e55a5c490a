import pytest
import torch

import gemskit
from test_gemskit import served_by


@pytest.fixture
def paths():
    """The kernels that a test launches, with kernels_nvidia.py serving the device."""
    torch.manual_seed(0)
    torch.compiler.reset()
    with served_by("nvidia") as taken:
        torch.use_deterministic_algorithms(False)
        yield taken
        gemskit.disable()
        gemskit._switch.overrides.clear()  # pytest's own threads would keep them, but use no op
