"""Loading a stored model version into a form that the engine can run."""

from dataclasses import replace

from recurra import tasks
from recurra.api.decoding import DEFAULT_DECODING
from recurra.core.errors import DamagedModel, SetupError
from recurra.core.limits import Limits
from recurra.engine.engine import Engine
from recurra.engine.predict import predict_now
from recurra.engine.streams import Model
from recurra.runtime.arena import arena_on
from recurra.runtime.device import Device
from recurra.runtime.loader import Loader
from recurra.store.listing import describe
from recurra.store.manifest import Bundle
from recurra.tasks.describe import with_kinds


def load_model(name: str, version: int, bundle: Bundle, device: Device, limits: Limits) -> Model:
    """Build the version's pipeline and state arena on `device`, or raise `DamagedModel`."""
    info = describe(name, version, bundle.manifest)
    loader = Loader(bundle, device)
    try:
        pipeline = tasks.get(info.task).import_pipeline()(loader)
        arena = arena_on(device, limits.arena_rows, pipeline.state_size)
    except (SetupError, ModuleNotFoundError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())
        raise DamagedModel(f"model {info.reference} cannot be loaded: {cause}") from error
    info = replace(info, device=device.name, precision=loader.precision, labels=pipeline.labels)
    return Model(with_kinds(info), bundle.digest, pipeline, arena)


def warm_up(model: Model) -> None:
    """Run every graph once, so that no user pays for its first run or finds that it fails."""
    predict_now(Engine(Limits()), model, [model.pipeline.sample], DEFAULT_DECODING)
