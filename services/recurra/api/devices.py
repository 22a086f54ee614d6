"""How a user names a device, for serving and training alike."""

import re

from recurra.core.errors import BadInput


def parse_device(name: str) -> tuple[str, int | None]:
    """Split a device's name into its kind (auto, cpu or cuda) and its index, if it has one."""
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,2}))?", name)):
        raise BadInput(f"a device is auto, cpu, cuda or cuda:N, not {name!r}")
    return name.partition(":")[0], int(match[1]) if match[1] else None
