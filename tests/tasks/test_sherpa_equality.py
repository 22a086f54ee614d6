"""Tiny imported recognisers of each architecture, against sherpa-onnx. See also tests/sherpa_full.py."""

import pytest

from fixtures.sherpa_checks import check_a_kill_changes_nothing, check_equal_to_sherpa
from fixtures.sherpa_models import TINY_MODELS


@pytest.mark.parametrize("name", TINY_MODELS)
def test_tokens_and_encoder_outputs_equal_those_of_sherpa_onnx(name, sherpa_folder, sherpa_store):
    check_equal_to_sherpa(sherpa_folder(name), sherpa_store(name), name, count=16, seconds=2)


async def test_a_killed_server_changes_nothing(sherpa_store):
    (store,) = set(map(sherpa_store, TINY_MODELS))
    await check_a_kill_changes_nothing(store, TINY_MODELS, count=2, seconds=8)
