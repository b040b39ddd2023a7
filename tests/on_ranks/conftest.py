"""These tests run on several ranks at once: tests/test_on_ranks.py launches them."""

import pytest


@pytest.fixture
def world():
    from mpitrain.comm.world import everyone

    return everyone()


def pytest_sessionstart(session):
    if session.config.getoption("--with-mpi"):
        from mpitrain.comm.world import everyone

        everyone()
