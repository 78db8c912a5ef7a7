import pytest

import qnn
from qnn.codegen import host, llvm
from qnn.target import TARGETS
from tests.support.small_graphs import affine


def test_targets_come_best_first():
    assert qnn.targets() == [name for name in TARGETS if name in qnn.targets()]
    assert qnn.targets()[-1] == "generic"


@pytest.mark.parametrize("name", [name for name, target in TARGETS.items() if target.features])
def test_a_target_that_the_cpu_lacks_is_refused(name, monkeypatch):
    monkeypatch.setattr(llvm, "host_features", frozenset)
    with pytest.raises(qnn.TargetError, match=f"cannot run the target '{name}'.*can run generic"):
        qnn.compile(affine(), target=name)


@pytest.mark.parametrize("name", ["AVX2", "", None, 3])
def test_an_unknown_target_is_refused(name):
    with pytest.raises(qnn.TargetError, match="is unknown; expected one of"):
        qnn.compile(affine(), target=name)


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", True])
def test_a_bad_thread_count_is_refused(threads):
    with pytest.raises(qnn.InputError, match="expected a positive integer or None"):
        qnn.compile(affine(), threads=threads)


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("", {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("4:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 16),
    ],
)
def test_cgroup_quotas_bound_the_cores(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(host, "allowed_cores", lambda: 16)
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **named}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.usable_cores(tmp_path) == cores
