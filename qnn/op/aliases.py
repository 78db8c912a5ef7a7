"""The public paths of the op classes, such as `qnn.op.linear.Dense`. The folders are private."""

import importlib
import sys

_MODULES = {
    **{
        name: f"quantized.{name}"
        for name in (
            "arithmetic", "clipping", "leaky", "pooling", "quantization", "reduction", "resizing",
            "sigmoids", "simulation", "table",
        )
    },
    **{
        name: f"quantized.layers.{name}"
        for name in ("blocked", "conv_transpose", "linear", "lstm", "matmul")
    },
    "arrangement": "quantized.movement",
    "probability": "quantized.softmax",
    **{
        name: f"compat.tflite.{name}"
        for name in ("functions", "hybrid", "nonlinear", "normalization", "svdf")
    },
    "ort": "compat.onnxruntime",
    **{
        f"ort.{name}": f"compat.onnxruntime.{name}"
        for name in (
            "activation", "arithmetic", "bilinear", "dynamic", "pooling", "recurrent", "softmax",
        )
    },
}  # fmt: skip


def install() -> None:
    """Import each module, which registers its ops and lowerings, and give it its public path."""
    for public, actual in _MODULES.items():
        module = sys.modules[f"qnn.op.{public}"] = importlib.import_module(f"qnn.op.{actual}")
        package, _, name = f"qnn.op.{public}".rpartition(".")
        setattr(sys.modules[package], name, module)


def public_path(cls: type) -> str:
    """Where users find an op's class, under `qnn.op`."""
    actual = cls.__module__.removeprefix("qnn.op.")
    public = next((name for name, module in _MODULES.items() if module == actual), actual)
    return f"{public}.{cls.__name__}"
