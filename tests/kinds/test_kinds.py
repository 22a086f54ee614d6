"""The kinds of input and result, and how a model's description names them."""

import aiohttp
import numpy as np
import pytest

from fixtures.processes import Console, free_address
from recurra import tasks
from recurra.api.model_info import ModelInfo
from recurra.client import Client, Tensors, errors
from recurra.kinds.base import input_kind, result_kind
from recurra.kinds.tensors import TENSOR_RESULTS
from recurra.tasks.describe import with_kinds
from recurra.wire.messages import read_info, write_info
from recurra.wire.results import CODEC_OF


@pytest.mark.parametrize("name", tasks.names())
def test_a_tasks_kinds_are_found_by_name_and_have_a_protobuf_form(name):
    task = tasks.get(name)
    assert input_kind(task.input_kind.name) is task.input_kind
    assert result_kind(task.result_kind.name) is task.result_kind
    assert CODEC_OF[task.result_kind.item_type].kind is task.result_kind


def test_an_unknown_kind_is_refused_and_an_unknown_task_is_still_described():
    with pytest.raises(errors.BadInput, match="'colours'"):
        result_kind("colours")
    assert with_kinds(info := ModelInfo("m", 1, "paint")) == info


def test_tensor_inputs_keep_their_order_on_the_wire():
    info = with_kinds(ModelInfo("m", 1, "forecast"))
    got = read_info(write_info(info))
    assert (got.input_kind, got.result_kind) == ("tensors", "tensors")
    assert list(got.tensor_inputs.items()) == [("values", "float64"), ("history", "float64")]


@pytest.mark.parametrize(
    "values, dtype",
    [
        ([128], "int8"),
        ([-1], "uint64"),
        ([2**63], "int64"),
        ([1.5], "int32"),
        ([1e6], "float16"),
        (["1"], "float32"),
        ([None], "float32"),
        ([[1], [1, 2]], "float32"),
    ],
)
def test_values_that_a_dtype_cannot_hold_are_refused(values, dtype):
    with pytest.raises(errors.BadInput):
        Tensors.from_lists({"x": values}, {"x": dtype})


def test_values_that_json_lacks_are_null():
    answer = Tensors.of({"row": np.array([1, np.nan, -np.inf]), "one": np.float32("inf")})
    wanted = {"row": [1, None, None], "one": None}
    assert TENSOR_RESULTS.as_object([answer], ()) == {"values": wanted}


async def test_the_console_reads_a_body_by_the_kind_that_the_server_names(server):
    with Client(server.address) as client:
        assert all(info.input_kind and info.result_kind for info in client.models())
        tokens = client.predict("bigru-tagger", "Dogs love shoes").tokens
    with Console("--server", server.address, "--trainer", free_address()) as console:
        async with aiohttp.ClientSession(console.address) as session:
            response = await session.post("/v1/models/bigru-tagger/predict", data="Dogs love shoes")
            (answer,) = (await response.json())["results"]
    assert [one["label"] for one in answer["tokens"]] == [token.label for token in tokens] != []
