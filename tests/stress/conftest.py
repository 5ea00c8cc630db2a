import pytest
import torch

import compmode


@pytest.fixture(autouse=True, scope="session")
def _warm():
    """The first run imports Dynamo, which adds to Tensor and to the import finders for good."""
    with compmode.comparison_mode():
        torch.ones(2, device="sim") + 1
