"""Settings shared by the package's tests and the chapters."""

import matplotlib.pyplot as plt
import pytest
from hypothesis import settings

pytest_plugins = ["tools.pytest_book"]

settings.register_profile("repeatable", derandomize=True, deadline=None)
settings.load_profile("repeatable")


@pytest.fixture(autouse=True)
def close_figures():
    """Matplotlib keeps every figure, and warns once twenty are open."""
    yield
    plt.close("all")
