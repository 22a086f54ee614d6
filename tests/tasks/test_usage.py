"""What each task says of its models, for front ends to show."""

import pytest

from fixtures.environment import ROOT
from recurra import tasks
from recurra.catalog.local import Local
from recurra.kinds.base import input_kind
from recurra.wire.messages import read_info, write_info

STORE = ROOT / "tests/formats/1"


@pytest.mark.parametrize("name", sorted(path.parent.name for path in STORE.glob("*/live")))
def test_a_model_describes_itself_and_answers_its_own_example(name, tmp_path):
    local = Local(STORE)
    info = local.model(name)
    usage = info.usage
    assert usage.summary and usage.limits and read_info(write_info(info)).usage == usage
    assert bool(usage.example) == (info.input_kind not in ("audio", "image"))
    if usage.columns:
        (table := tmp_path / "example.csv").write_text(usage.example)
        task = tasks.get(info.task)
        (read,) = task.read_inputs(str(table), task.recipe_class.model_validate(info.recipe))
        assert local.predict(name, read.load()).items
    elif usage.example:
        data = input_kind(info.input_kind).from_body(usage.example.encode(), info.tensor_inputs)
        assert local.predict(name, data).items
