from types import SimpleNamespace

import pytest

import qnn
from qnn.codegen import llvm
from qnn.codegen.target import aarch64_features, host
from qnn.codegen.target.machine import Machine
from qnn.target import target_names
from tests.support.native import TARGETS
from tests.support.small_graphs import affine


def test_targets_come_best_first():
    assert qnn.targets() == [name for name in TARGETS if name in qnn.targets()]
    assert qnn.targets()[-1] == "generic"


@pytest.mark.parametrize("name", [name for name in target_names() if TARGETS[name].features])
def test_a_target_that_the_cpu_lacks_is_refused(name, monkeypatch):
    monkeypatch.setattr(llvm, "host_features", frozenset)
    monkeypatch.setattr(aarch64_features, "detect", frozenset)
    with pytest.raises(qnn.TargetError, match=f"cannot run the target '{name}'.*can run generic"):
        qnn.compile(affine(), target=name)


@pytest.mark.parametrize("granted", [True, False])
def test_amx_needs_permission_and_is_never_the_default(granted, monkeypatch):
    triple, requests = "x86_64-linux-gnu", []
    monkeypatch.setattr(llvm, "host_triple", lambda: triple)
    monkeypatch.setattr(llvm, "host_features", lambda: Machine.of(TARGETS["amx"], triple).requires)
    monkeypatch.setattr(host, "_request_amx", lambda: requests.append(1) or granted)
    assert (host.resolve("native").name, requests) == ("avx512vnni", [])
    assert ("amx" in qnn.targets()) == granted


def sysctl_with_dot_products(key, value, *_):
    value[0] = 1
    return 0 if key == b"hw.optional.arm.FEAT_DotProd" else -1


@pytest.mark.parametrize(
    ("functions", "features"),
    [
        ({}, set()),
        # What Linux reports for a Cortex-A53, a Cortex-A76 and a CPU with i8mm.
        ({"getauxval": lambda entry: {16: 0x8FF, 26: 0}[entry.value]}, set()),
        ({"getauxval": lambda entry: {16: 0x10119FFF, 26: 0}[entry.value]}, {"dotprod"}),
        ({"getauxval": lambda entry: {16: -1, 26: 0x2000}[entry.value]}, {"dotprod", "i8mm"}),
        ({"sysctlbyname": sysctl_with_dot_products}, {"dotprod"}),
        ({"IsProcessorFeaturePresent": lambda feature: feature == 43}, {"dotprod"}),
    ],
)
def test_arm_features_are_read_on_each_system(functions, features):
    assert aarch64_features.reported_by(SimpleNamespace(**functions)) == {
        "neon",
        "fp-armv8",
        *features,
    }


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
