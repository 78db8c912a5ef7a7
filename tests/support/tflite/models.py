"""Builds TFLite files in memory.

model = Model()
x = model.input((1, 8), "int8", 0.1, -3)
y = model.op("ADD", [x, x], model.tensor((1, 8), "int8", 0.2), "AddOptions")
data = model.build(y)
"""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema


class Model:
    """Tensors are indices. Each method adds to the subgraph that was started last."""

    def __init__(self):
        self.root = schema.ModelT()
        self.root.version = 3
        self.root.buffers = [schema.BufferT()]
        self.root.operatorCodes, self.root.subgraphs = [], []
        self.start_subgraph()

    def start_subgraph(self):
        self.subgraph = schema.SubGraphT()
        for field in ("tensors", "inputs", "outputs", "operators"):
            setattr(self.subgraph, field, [])
        self.root.subgraphs.append(self.subgraph)

    def tensor(self, shape, dtype, scale=None, zero_point=0, axis=0, **fields):
        """`dtype` is NumPy's or the schema's name. `fields` are such as `name` or `isVariable`."""
        tensor = schema.TensorT()
        tensor.shape = list(shape)
        name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
        tensor.type = getattr(schema.TensorType, name.upper())
        tensor.name = f"t{len(self.subgraph.tensors)}"
        if scale is not None:
            scales = np.atleast_1d(np.asarray(scale, np.float32))
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale = scales
            tensor.quantization.zeroPoint = np.broadcast_to(zero_point, scales.shape).tolist()
            tensor.quantization.quantizedDimension = axis
        _assign(tensor, fields)
        self.subgraph.tensors.append(tensor)
        return len(self.subgraph.tensors) - 1

    def input(self, *args, **kwargs):
        """A tensor that is an input of the subgraph."""
        self.subgraph.inputs.append(self.tensor(*args, **kwargs))
        return self.subgraph.inputs[-1]

    def const(self, data, dtype=None, *args, shape=None, **kwargs):
        """A constant. Python integers become int32, and Python floats float32."""
        if dtype is None and not isinstance(data, np.ndarray | np.generic):
            dtype = {"i": "int32", "f": "float32", "b": "bool"}[np.asarray(data).dtype.kind]
        array = np.asarray(data, None if dtype in ("int2", "int4", "uint4") else dtype)
        buffer = schema.BufferT()
        buffer.data = np.frombuffer(array.tobytes(), np.uint8)
        self.root.buffers.append(buffer)
        shape = array.shape if shape is None else shape
        index = len(self.root.buffers) - 1
        return self.tensor(shape, dtype or array.dtype, *args, buffer=index, **kwargs)

    def op(
        self, name, inputs, outputs, options=None, /, *, intermediates=(), custom=None, **fields
    ):
        """Add an operator and return `outputs`, which is one tensor or a list.

        `options` names the options table, and `fields` fill it, in the schema's snake case.
        With `custom`, the bytes of its options, `name` is a custom code.
        """
        code = schema.OperatorCodeT()
        code.builtinCode = getattr(schema.BuiltinOperator, name if custom is None else "CUSTOM")
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        operator = schema.OperatorT()
        if custom is not None:
            code.customCode, operator.customOptions = name, list(custom)
        known = [vars(each) for each in self.root.operatorCodes]
        if vars(code) not in known:
            self.root.operatorCodes.append(code)
        operator.opcodeIndex = [*known, vars(code)].index(vars(code))
        operator.inputs = [-1 if index is None else index for index in inputs]
        operator.outputs = [outputs] if isinstance(outputs, int) else list(outputs)
        operator.intermediates = list(intermediates) or None
        if options is not None:
            union = "Options" if hasattr(schema.BuiltinOptions, options) else "Options2"
            kind = getattr(getattr(schema, f"Builtin{union}"), options)
            table = getattr(schema, options + "T")()
            _assign(table, fields)
            _assign(operator, {f"builtin{union}": table, f"builtin{union}Type": kind})
        self.subgraph.operators.append(operator)
        return outputs

    def build(self, *outputs):
        """The file, with these outputs of its first subgraph."""
        self.root.subgraphs[0].outputs = list(outputs)
        return pack(self.root)


def _assign(table, fields):
    for field, value in fields.items():
        first, *rest = field.split("_")
        name = first + "".join(word.capitalize() for word in rest)
        assert hasattr(table, name), f"{type(table).__name__} has no field {field}"
        setattr(table, name, value)


def pack(root):
    builder = flatbuffers.Builder(1024)
    builder.Finish(root.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def unpack(data):
    return schema.ModelT.InitFromPackedBuf(data, 0)


def with_logits(data):
    """The same model, with the input of each softmax as a further output."""
    root = unpack(data)
    main = root.subgraphs[0]
    codes = [max(code.builtinCode, code.deprecatedBuiltinCode) for code in root.operatorCodes]
    softmaxes = [
        o for o in main.operators if codes[o.opcodeIndex] == schema.BuiltinOperator.SOFTMAX
    ]
    logits = [operator.inputs[0] for operator in softmaxes]
    main.outputs = [*main.outputs, *(index for index in logits if index not in main.inputs)]
    return pack(root)


def random_array(rng, shape, dtype):
    """Integers over the whole range of `dtype`, or standard normal floats."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return rng.standard_normal(shape).astype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
