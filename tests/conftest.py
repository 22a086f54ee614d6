"""The test session's settings, and the store of test models and the server that all tests share."""

import fcntl
import os
import time
from functools import partial

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # the tests' models are too small to share out


import pytest
from hypothesis import HealthCheck, settings

from fixtures.environment import ON_CUDA, bound_device
from fixtures.models import (
    CLASSIFIERS,
    FORECASTERS,
    GENERATORS,
    OTHER_TAGGERS,
    RAW_TEXT_TAGGERS,
    RECOGNISERS,
    TAGGERS,
    TRANSLATORS,
    make_classifier,
    make_forecaster,
    make_generator,
    make_raw_text_tagger,
    make_recogniser,
    make_series_classifier,
    make_tagger,
    make_translator,
)
from fixtures.onnx_models import make_total
from fixtures.processes import Server
from recurra.core.errors import SetupError
from recurra.runtime.cuda.gather_scatter import gather_scatter_for
from recurra.store.store import Store

for variable in ("INFERENCE_TOKEN", "TRAINING_TOKEN", "TLS_CA", "TAGGERS"):
    os.environ.pop(f"RECURRA_{variable}", None)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_sessionstart():
    if ON_CUDA:
        try:
            gather_scatter_for(bound_device())
        except SetupError as error:
            pytest.exit(str(error), 1)


@pytest.fixture(scope="session")
def trainables():
    return {}


@pytest.fixture(scope="session")
def store(tmp_path_factory, trainables):
    """A small untrained model of every kind, exported for real. Parallel workers share the exports."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    shared, made = Store(base / "exported"), Store(tmp_path_factory.mktemp("store"))
    makers = [
        (make_tagger, TAGGERS),
        (make_translator, TRANSLATORS),
        (make_recogniser, RECOGNISERS),
    ]
    makers += [
        (make_raw_text_tagger, RAW_TEXT_TAGGERS),
        (make_classifier, CLASSIFIERS),
        (make_generator, GENERATORS),
    ]
    makers += [(make_tagger, OTHER_TAGGERS), (make_forecaster, FORECASTERS)]
    makers += [(make_series_classifier, {"series-classifier": {}})]
    waiting = [
        (name, partial(make, **recipe))
        for make, recipes in makers
        for name, recipe in recipes.items()
    ]
    while waiting:
        name, make = waiting.pop(0)
        with (base / f"{name}.lock").open("w") as lock, pytest.MonkeyPatch.context() as patch:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                waiting.append((name, make))
                time.sleep(0.02)
                continue
            if exported := shared.versions(name):
                patch.setattr(
                    "recurra.training.bundle.export_bundle",
                    lambda *_, name=name: shared.read(name, 1),
                )
            trainables[name], bundle = make()
            for one in [made] if exported else [made, shared]:
                one.publish(name, bundle)
    made.publish("total", make_total())
    return made


@pytest.fixture(scope="session")
def server(store):
    with Server(store.root) as running:
        yield running
        assert "traceback" not in running.log().lower()
