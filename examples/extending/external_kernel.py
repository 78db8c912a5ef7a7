"""A back end takes the quantized LSTM whole, and runs its own C: in the JIT, and ahead of time.

Run it with `python examples/extending/external_kernel.py`. It needs a C compiler.
"""

import functools
import math
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import qnn

SOURCE = """
#include <stdint.h>

static int32_t clamp(int32_t x, int32_t top) { return x > top ? top : x < ~top ? ~top : x; }

/* x * multiplier / 2^(31 + shift), rounded twice, and held to 16 bits. */
static int32_t scale(int32_t x, int32_t multiplier, int32_t shift)
{
    int64_t high = ((int64_t)x * multiplier + (1 << 30)) >> 31;
    int64_t half = shift ? (1 << (shift - 1)) - (high < 0) : 0;
    return clamp((int32_t)((high + half) >> shift), 32767);
}

static int32_t dot(const int8_t *x, int32_t zero, const int8_t *w, int32_t count)
{
    int32_t total = 0;
    for (int32_t i = 0; i < count; i++) total += (x[i] - zero) * w[i];
    return total;
}

/* `ratios` has a multiplier and a shift for each row of w, then of r, then for the output. */
int32_t acme_lstm(const int8_t *x, const int8_t *w, const int8_t *r, const int32_t *bias,
    const int8_t *hidden, const int16_t *cell, const int32_t *ratios, const int16_t *logistic,
    const int16_t *squash, int32_t steps, int32_t inputs, int32_t units, int32_t x_zero,
    int32_t zero, int32_t limit, int8_t *y, int8_t *last_hidden, int16_t *last_cell)
{
    logistic += 32768, squash += 32768;
    for (int32_t t = 0; t < steps; t++, x += inputs, hidden = y, cell = last_cell, y += units) {
        for (int32_t u = 0; u < units; u++) {
            int32_t gate[4];
            for (int32_t g = 0; g < 4; g++) {
                int32_t row = g * units + u;
                const int32_t *a = ratios + 2 * row, *b = a + 8 * units;
                int32_t sum = scale(dot(x, x_zero, w + row * inputs, inputs) + bias[row], *a, a[1])
                    + scale(dot(hidden, zero, r + row * units, units), *b, b[1]);
                gate[g] = (g == 2 ? squash : logistic)[clamp(sum, 32767)];
            }
            const int32_t *out = ratios + 16 * units;
            int32_t kept = scale(gate[1] * cell[u], 1 << 30, 14);
            int32_t next = clamp(kept + scale(gate[0] * gate[2], 1 << 30, 17), 32767);
            last_cell[u] = (int16_t)(next > limit ? limit : next < -limit ? -limit : next);
            int32_t product = scale(gate[3] * squash[last_cell[u]], *out, out[1]);
            y[u] = last_hidden[u] = (int8_t)clamp(product + zero, 127);
        }
    }
    return 0;
}
"""
CELL = qnn.QType("int16", 2.0**-12)
FOLDER = tempfile.TemporaryDirectory()
C_FILE, LIBRARY = Path(FOLDER.name, "acme.c"), Path(FOLDER.name, "libacme.so")


@functools.cache
def c_function():
    """A real back end would ship its library."""
    C_FILE.write_text(SOURCE)
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", C_FILE, "-o", LIBRARY], check=True)
    return qnn.CFunction("acme_lstm", LIBRARY)


@functools.cache
def tables():
    """The two activations of every int16, as tflite-micro computes them."""
    x, out = qnn.input("x", (65536,), CELL), qnn.QType("int16", 2.0**-15)
    kinds = (qnn.op.sigmoids.Logistic, qnn.op.sigmoids.Tanh)
    results = [kind(out, kernel="tflite-micro")(x) for kind in kinds]
    return qnn.interpret(qnn.Graph([x], results), np.arange(-32768, 32768, dtype=np.int16))


def multiplier_and_shift(ratio):
    fraction, exponent = math.frexp(ratio)
    return min(math.floor(fraction * 2**31 + 0.5), 2**31 - 1), -exponent


@qnn.external_kernel("qnn.lstm")
def acme_lstm(b, op, x, w, r, bias, hidden, cell, *extras):
    (steps, batch, inputs), units = x.shape, cell.shape[1]
    if op != type(op)(kernel="tflite-micro", cell_clip=op.cell_clip):
        return b.decline("it takes tflite-micro's plain LSTM")
    if batch != 1 or not steps or cell.qtype != CELL:
        return b.decline("it takes one sequence, and a cell in the scale 2^-12")
    if any(each.dtype != np.int8 for each in (x, w, r, hidden)):
        return b.decline("it takes int8")
    # Every component's parameters are in the operands' types.
    ratios = [
        *np.broadcast_to(x.qtype.scale * w.qtype.scale * 2**12, 4 * units),
        *np.broadcast_to(hidden.qtype.scale * r.qtype.scale * 2**12, 4 * units),
        2.0**-30 / hidden.qtype.scale,
    ]
    if not 2.0**-31 <= min(ratios) <= max(ratios) < 1:
        return b.decline("it only scales down")
    constants = (np.int32([multiplier_and_shift(each) for each in ratios]), *tables())
    limit = 32768 if op.cell_clip is None else int(min(op.cell_clip / CELL.scale, 32767))
    numbers = (steps, inputs, units, x.qtype.zero_point, hidden.qtype.zero_point, limit)
    return b.call(c_function(), x, w, r, bias, hidden, cell, *constants, *numbers)


def network(batch, steps=12, inputs=10, units=6):
    random = np.random.default_rng(0)
    rows = qnn.QType("int8", np.linspace(0.002, 0.004, 4 * units), axis=0)
    x = qnn.input("x", (steps, batch, inputs), qnn.QType("int8", 0.02, 5))
    w, r = (qnn.const(random.integers(-127, 128, (4 * units, n)), rows) for n in (inputs, units))
    sums = qnn.QType("int32", x.qtype.scale * rows.scale, axis=0)
    bias = qnn.const(random.integers(-5000, 5000, 4 * units), sums)
    hidden = qnn.const(np.full((batch, units), -3), qnn.QType("int8", 2.0**-7, -3))
    cell = qnn.const(np.zeros((batch, units)), CELL)
    y, _, _ = qnn.op.lstm_layer(x, w, r, bias, hidden, cell, cell_clip=1.5, kernel="tflite-micro")
    return qnn.Graph([x], [y]), random.integers(-128, 128, x.shape, np.int8)


def main():
    for batch, is_taken in [(1, True), (2, False)]:
        graph, x = network(batch)
        expected = qnn.interpret(graph, x)  # which runs the op's lowering
        assert np.array_equal(qnn.compile(graph)(x), expected)

        built = qnn.build(graph, FOLDER.name)
        assert ("int32_t acme_lstm(" in built.header.read_text()) == is_taken
        program, source, result = (Path(FOLDER.name, name) for name in ("run", "x.bin", "y.bin"))
        subprocess.run(["cc", built.example, built.object_file, C_FILE, "-o", program], check=True)
        x.tofile(source)
        subprocess.run([program, source, result], check=True)
        assert result.read_bytes() == expected.tobytes()
        print(f"A batch of {batch} is {'taken' if is_taken else 'declined'}, and exact both ways.")


if __name__ == "__main__":
    main()
