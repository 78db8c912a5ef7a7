import math
import pickle

import numpy as np
import pytest

import qnn
from tests.support.onnx.text import load, model

COUNT = 20_000
X = np.zeros(COUNT, np.float32)


def noise():
    body = "y = RandomNormalLike<mean=1., scale=2.>(x) z = RandomUniformLike<low=-1., high=3.>(x)"
    return load(model("float[n] x", body, "y, z"))


def assert_distributed(samples, cumulative):
    """Kolmogorov and Smirnov's test, at a level of 0.001."""
    shares = np.array([cumulative(x) for x in np.sort(samples)])
    assert np.abs(shares - np.arange(COUNT) / COUNT).max() < 1.95 / math.sqrt(COUNT)


def test_draws_have_their_distributions_and_are_uncorrelated():
    run = qnn.compile(noise())
    (normal, uniform), later = run(X), run(X)
    assert_distributed(normal, lambda x: (1 + math.erf((x - 1) / math.sqrt(8))) / 2)
    assert_distributed(uniform, lambda x: (x + 1) / 4)
    correlations = np.corrcoef([normal, uniform, *later, np.roll(uniform, 1)]) - np.eye(5)
    assert np.abs(correlations).max() < 4 / math.sqrt(COUNT)


def test_a_seed_decides_the_draws_wherever_the_graph_runs(tmp_path):
    qnn.save(noise(), tmp_path / "noise.qnn")
    run = qnn.compile(tmp_path / "noise.qnn")
    run.reset(seed=2**64 - 5)
    twin, first = pickle.loads(pickle.dumps(run)), run(X)[1]
    np.testing.assert_array_equal(twin(X)[1], first)
    np.testing.assert_array_equal(qnn.interpret(noise(), X, seed=2**64 - 5)[1], first)
    run.reset()
    np.testing.assert_array_equal(run(X)[1], unseeded := qnn.interpret(noise(), X)[1])
    assert (unseeded != first).mean() > 0.99


def test_bernoulli_and_multinomial_follow_their_probabilities():
    body = f"y = Bernoulli(p) z = Multinomial<sample_size={COUNT}>(logits)"
    graph = load(model("float[n] p, float[1, 4] logits", body, "y, z"))
    coins, classes = qnn.interpret(graph, X + 0.2, np.float32([[0, -np.inf, math.log(3), -np.inf]]))
    assert abs(coins.mean() - 0.2) < 0.01
    assert set(classes.ravel()) == {0, 2} and abs((classes == 2).mean() - 0.75) < 0.01


def test_each_step_of_a_loop_draws_anew():
    body = """y = Loop(n, go) <body = step (int64 i, bool c) => (bool d, float[3] r) {
        d = Identity(c) r = RandomUniform<shape=[3]>() }>"""
    graph = load(model("bool go", body, n=np.array(4)))
    assert len(np.unique(qnn.interpret(graph, np.array(True)))) == 12


def test_a_seed_is_refused_if_it_is_no_use():
    with pytest.raises(qnn.InputError, match="draws no random numbers"):
        qnn.compile(load(model("float[2] x", "y = Relu(x)"))).reset(seed=1)
    with pytest.raises(qnn.InputError, match="seed is -1"):
        qnn.interpret(noise(), X, seed=-1)
