"""The number of threads that ONNX Runtime is given."""

import pytest

from recurra.runtime.device import usable_cpus


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "150000 100000"},
        {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
    ],
)
def test_threads_follow_the_cpu_quota(tmp_path, files):
    unlimited = usable_cpus(tmp_path)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cpus(tmp_path) == 1
    (tmp_path / "cpu.max").write_text("max 100000")
    assert usable_cpus(tmp_path) == unlimited
