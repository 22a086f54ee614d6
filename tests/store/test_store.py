"""The model store in a local folder."""

import pytest

from fixtures.store_contract import *  # noqa: F403


@pytest.fixture
def root(tmp_path):
    return tmp_path
