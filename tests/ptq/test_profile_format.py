import codecs
import contextlib
import json
import random
from pathlib import Path

import pytest

import qnn
from qnn.ptq import Profile
from tests.support.float_networks import cnn, mlp, profiled

SAMPLE = Path(__file__).with_name("version1.profile.json")


def test_a_saved_profile_reloads_equal(tmp_path):
    _, profile = profiled(cnn)
    profile.save(tmp_path / "p.json")
    assert Profile.load(tmp_path / "p.json") == profile
    assert [path.name for path in tmp_path.iterdir()] == ["p.json"]


def test_version_1_still_loads_and_quantizes():
    """The sample is of `mlp`, on the rows -1, -0.5, ... 2.5 and its double."""
    profile = Profile.load(SAMPLE)
    assert (profile.samples, profile.tensors["x"].low, profile.tensors["x"].high) == (2, -2, 5)
    assert profile.channels["fc/input"].mean.tolist() == [0.75 * n for n in range(-2, 6)]
    quantized = qnn.ptq.quantize(mlp(), profile, calibration="minmax")
    found = qnn.ptq.scaling_factors(quantized)["x"]
    assert (found.scale, found.zero_point) == (pytest.approx(7 / 255), -55)


def test_version_2_has_the_squares():
    """The sample is of the same model and rows."""
    channels = Profile.load(SAMPLE.with_name("version2.profile.json")).channels["fc/input"]
    assert channels.variance.tolist() == [(n / 4) ** 2 for n in range(-2, 6)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_passed_through_windows_loads(tmp_path, encoding):
    path = tmp_path / "p.json"
    path.write_bytes(codecs.encode(SAMPLE.read_text().replace("\n", "\r\n"), encoding))
    assert Profile.load(path) == Profile.load(SAMPLE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "version 3; this qnn reads versions 1 to 2"),
        ('"qnn-profile"', '"other"', "lacks"),
        ('"min":-2.0', '"min":NaN', "'x'.*no finite"),
        ('"min":-2.0', '"min":6', "'x'.*above"),
        ('"min":-2.0', '"min":1e999', "'x'.*no finite"),
        ('"counts":[1', '"counts":[-1', "counts"),
        ('"counts":[', '"counts":[1,', "differ in length"),
        ('"bins":[', '"bins":[99999,', "bins"),
        ('"count":2', '"count":0', "channels are missing"),
        ('"samples": 2', '"samples": true', "bool"),
        ("{", "[" * 100_000, "not JSON"),
        ("}\n}\n", "", "not JSON"),
    ],
    ids=lambda text: text[:20],
)
def test_damage_is_named(tmp_path, old, new, message):
    path = tmp_path / "p.json"
    path.write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(qnn.ModelError, match=f"p.json is not a usable profile.*{message}"):
        Profile.load(path)


def test_any_changed_field_is_refused_or_quantizes(tmp_path):
    chooser, path = random.Random(0), tmp_path / "p.json"
    junk = [None, "", [], {}, 0, -1, 1, 2**53, 2**200, 3e38, -3e38, 1e-45, [0], 8000, -8000]
    loaded = 0
    for _ in range(200):
        holder = document = json.loads(SAMPLE.read_text())
        while True:
            key = chooser.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not isinstance(holder[key], dict | list) or chooser.random() < 0.1:
                break
            holder = holder[key]
        holder[key] = chooser.choice(junk)
        path.write_text(json.dumps(document))
        with contextlib.suppress(qnn.ModelError, qnn.InputError):
            calibration = chooser.choice(["minmax", "percentile", "kl", "mse"])
            qnn.ptq.quantize(mlp(), Profile.load(path), calibration=calibration)
            loaded += 1
    assert 0 < loaded < 200
