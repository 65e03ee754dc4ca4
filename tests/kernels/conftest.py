import pytest

from tests.kernels import data


@pytest.fixture(autouse=True)
def _same_data_in_any_order_of_tests():
    data.reseed(0)
