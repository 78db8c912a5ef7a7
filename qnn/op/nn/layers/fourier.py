"""Fourier transforms, as products with a table. That suits the short frames of audio models.

A signal's last axis holds a real part, or a real and an imaginary one.
"""

import attrs
import numpy as np

from qnn.dtypes import Array
from qnn.errors import UnsupportedError
from qnn.ir import Tensor, Value, const, define_op, dims
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.nn.base import Composite, require_like
from qnn.op.nn.layers.linear import Conv2d, Dense
from qnn.op.support.checks import require

#: The table grows with the square of the length.
_MAX_LENGTH = 4096
#: An angle far below any rounding error of the sums.
_TILT = 2.0**-40


def _require_signal(x: Tensor, length: int) -> None:
    require_like(x)
    require(x.rank > 1 and x.shape[-1] in (1, 2), "x", x, "samples of one or two parts")
    if not 0 < length <= _MAX_LENGTH:
        raise UnsupportedError(f"the length is {length}; supported are 1 to {_MAX_LENGTH}")


def _complex(x: Array) -> Array:
    return np.asarray(x @ np.array([1, 1j])[: x.shape[-1]])


def _table(length: int, bins: int, samples: int, sign: int) -> Array:
    """exp(sign * 2 pi i * bin * sample / length)."""
    turns = np.outer(np.arange(bins), np.arange(samples)) % length
    roots = np.exp(sign * 2j * np.pi * np.arange(length) / length)
    # Quarter turns are exact, as they are in a fast transform.
    return np.asarray(roots.round(15)[turns])


def _of_real_signal(table: Array) -> Array:
    """Tilt the bins that are real, so that a negative one has the phase pi, and not -pi.

    That is its phase in PyTorch, but PyTorch exports an `atan2` that tests for imaginary parts
    above zero. Vocoders such as Kokoro's need it, and ONNX Runtime's rounding mostly gives it.
    """
    return np.where(table.imag.any(1, keepdims=True), table, table * (1 - 1j * _TILT))


def _as_weights(table: Array, x: Value, parts: int) -> Array:
    """A complex table as real weights: (bins * parts, samples, parts of x)."""
    blocks = np.array([[table.real, -table.imag], [table.imag, table.real]], x.dtype)
    weights = blocks[:parts, : dims.static(x.shape[-1:])[0]].transpose(2, 0, 3, 1)
    return weights.reshape(len(table) * parts, *weights.shape[2:])


@define_op("nn.dft")
@attrs.frozen
class Dft(Composite):
    """The discrete Fourier transform of x (..., samples, parts), cut or padded to `length`.

    The parts are real, or real and imaginary. With `onesided`, the spectrum has only the first
    `length // 2 + 1` bins, and an `inverse` gives real numbers.
    """

    length: int
    inverse: bool = False
    onesided: bool = False

    @property
    def result(self) -> tuple[int, int]:
        """The number of entries in a result, and of their parts."""
        if self.onesided:
            return (self.length, 1) if self.inverse else (self.length // 2 + 1, 2)
        return self.length, 2

    def infer(self, x: Tensor) -> Tensor:
        _require_signal(x, self.length)
        return Tensor((*x.shape[:-2], *self.result), x.dtype)

    def reference(self, x: Array) -> Array:
        if self.inverse and self.onesided:
            return np.fft.irfft(_complex(x), self.length)[..., None]
        y = (np.fft.ifft if self.inverse else np.fft.fft)(_complex(x), self.length)
        return np.stack([y.real, y.imag], -1)[..., : self.result[0], :]


@lowering(Dft)
def multiply_by_table(b: Builder, op: Dft, x: Value) -> Value:
    (bins, parts), outer = op.result, x.shape[:-2]
    samples = op.length // 2 + 1 if parts == 1 else op.length
    if isinstance(x.shape[-2], int):
        samples = min(samples, x.shape[-2])
    table = _table(op.length, bins, samples, 1 if op.inverse else -1)
    if x.shape[-1] == 1 and not op.inverse:
        table = _of_real_signal(table)
    if parts == 1:
        # Each bin stands for its mirror image too, unless it is its own.
        table = table * np.where(2 * np.arange(samples) % op.length, 2, 1)
    weights = _as_weights(table / op.length if op.inverse else table, x, parts)
    missing = dims.maximum(samples - x.shape[-2], 0)
    x = b.slice(b.pad(x, [*[(0, 0)] * len(outer), (0, missing), (0, 0)], 0), -2, 0, samples)
    rows = b.reshape(x, (*outer, samples * x.shape[-1]))
    result = Dense()(rows, const(weights.reshape(bins * parts, -1)))
    return b.reshape(result, (*outer, bins, parts))


@define_op("nn.stft")
@attrs.frozen
class Stft(Composite):
    """`nn.dft` of the frames of x (batch, samples, parts), `step` apart, each times `window`."""

    length: int
    step: int
    onesided: bool = True

    def infer(self, x: Tensor, window: Tensor | None = None) -> Tensor:
        _require_signal(x, self.length)
        require_like(x, window=window)
        require(self.step > 0, "step", self.step, "a positive integer")
        usable = x.rank == 3 and dims.bounds(x.shape[1])[1] >= self.length
        require(usable, "x", x, f"(batch, {self.length} or more samples, parts)")
        usable = window is None or window.shape == (self.length,)
        require(usable, "window", window, f"{self.length} numbers")
        frames = (x.shape[1] - self.length) // self.step + 1
        return Tensor((x.shape[0], frames, *self.of_frame.result), x.dtype)

    @property
    def of_frame(self) -> Dft:
        return Dft(self.length, onesided=self.onesided)

    def reference(self, x: Array, window: Array | float = 1.0) -> Array:
        frames = np.lib.stride_tricks.sliding_window_view(x, self.length, 1)[:, :: self.step]
        return self.of_frame.reference((frames * window).swapaxes(-1, -2))


@lowering(Stft)
def convolve_with_table(b: Builder, op: Stft, x: Value, window: Value | None = None) -> Value:
    bins, _ = op.of_frame.result
    table = _table(op.length, bins, op.length, -1)
    table = _of_real_signal(table) if x.shape[-1] == 1 else table
    weights = const(_as_weights(table, x, 2)[:, None])
    if window is not None:
        weights = weights * b.reshape(window, (op.length, 1))
    frames = Conv2d(strides=(1, op.step))(b.reshape(x, (x.shape[0], 1, *x.shape[1:])), weights)
    return b.reshape(frames, (x.shape[0], frames.shape[2], bins, 2))
