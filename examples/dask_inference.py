"""Batch inference on a Dask cluster of two processes, on this machine's loopback interface.

For a real cluster, pass its scheduler's address to `Client`. Each worker needs qnn installed.
"""

import numpy as np
from distributed import Client, LocalCluster

import qnn


def classifier() -> qnn.Graph:
    """Any graph or model file would do."""
    weights = np.random.default_rng(0).integers(-127, 128, (10, 64))
    x = qnn.input("x", ("batch", 64), "float32")
    q = qnn.op.quantize(x, qnn.QType("int8", 0.05))
    scores = qnn.op.dense(q, qnn.const(weights, qnn.QType("int8", 0.01)))
    return qnn.Graph([x], [qnn.op.dequantize(scores)])


def predict(batch: np.ndarray, model: qnn.Model) -> np.ndarray:
    return model(batch).argmax(axis=1)


def main() -> None:
    # The workers are the parallelism, so each call takes one thread.
    model = qnn.compile(classifier(), threads=1)
    batches = list(np.random.default_rng(1).normal(size=(16, 256, 64)).astype(np.float32))
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, Client(cluster) as client:
        # Sent once to each worker, instead of once with each batch.
        shared = client.scatter(model, broadcast=True)
        labels = np.concatenate(client.gather(client.map(predict, batches, model=shared)))
    assert np.array_equal(labels, np.concatenate([predict(batch, model) for batch in batches]))
    print(f"{labels.size} predictions on 2 workers equal those of this process")


if __name__ == "__main__":
    main()
