"""The test session's settings, and the store of test models and the server that all tests share."""

import fcntl
import gc
import os
import time
from functools import cache, partial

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
from fixtures.sherpa_models import sherpa_folder, sherpa_store  # noqa: F401
from recurra.core.errors import SetupError
from recurra.core.limits import GC_THRESHOLD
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
gc.set_threshold(GC_THRESHOLD)  # as the command line does

# Parallel workers take whole files in order, so the slowest go first and all end together. The
# first two use `store`, so that the workers share its exports between them.
SLOWEST_FILES = [
    "test_stream_invariance.py",
    "test_series.py",
    "test_trainer.py",
    "test_trees_and_graphs.py",
    "test_training.py",
    "test_translate.py",
    "test_search.py",
    "test_resume.py",
    "test_speech.py",
    "test_sherpa_equality.py",
    "test_captions.py",
    "test_service.py",
    "test_metric_direction.py",
    "test_client_faults.py",
    "test_export.py",
    "test_import_state.py",
    "test_cli.py",
    "test_classify.py",
    "test_docs.py",
    "test_generate.py",
    "test_tag_raw_text.py",
]


def pytest_sessionstart():
    if ON_CUDA:
        try:
            gather_scatter_for(bound_device())
        except SetupError as error:
            pytest.exit(str(error), 1)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    ranks = {name: rank for rank, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))


def pytest_collection_finish():
    gc.freeze()  # so that collections skip the many objects that importing PyTorch made


@cache
def reuse_onnx_registry():
    """Make PyTorch's exporter build its table of operators once, and not for every graph."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))


@pytest.fixture(scope="session")
def trainables():
    """The PyTorch side of each model in `store`, by name. `store` fills this in."""
    return {}


@pytest.fixture(scope="session")
def store(tmp_path_factory, trainables):
    """A small untrained model of every kind, exported for real. Parallel workers share the exports."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    shared, made = Store(base / "exported"), Store(tmp_path_factory.mktemp("store"))
    makers = [
        (make_tagger, TAGGERS | OTHER_TAGGERS),
        (make_translator, TRANSLATORS),
        (make_recogniser, RECOGNISERS),
        (make_raw_text_tagger, RAW_TEXT_TAGGERS),
        (make_classifier, CLASSIFIERS),
        (make_generator, GENERATORS),
        (make_forecaster, FORECASTERS),
        (make_series_classifier, {"series-classifier": {}}),
    ]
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
            else:
                reuse_onnx_registry()
            trainables[name], bundle = make()
            for one in [made] if exported else [made, shared]:
                one.publish(name, bundle)
    made.publish("total", make_total())
    return made


@pytest.fixture(scope="session")
def server(store):
    """A server of `store`, whose log must hold no traceback at the end."""
    with Server(store.root) as running:
        yield running
        assert "traceback" not in running.log().lower()
