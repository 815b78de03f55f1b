import pytest
import torch as th
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seeded_torch():
    th.set_num_threads(1)
    th.manual_seed(0)
