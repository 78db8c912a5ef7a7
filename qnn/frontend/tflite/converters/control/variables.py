"""Resource variables, which hold the state of streaming models."""

from qnn.frontend.tflite.call import TfliteOperator, type_of
from qnn.frontend.tflite.registry import converter
from qnn.ir import Value


def _variable(call: TfliteOperator) -> str:
    handle = call.tensor(0)
    call.require(handle in call.variables.handles, "input 0 does not come from a VAR_HANDLE")
    return call.variables.handles[handle]


@converter("VAR_HANDLE")
def var_handle(call: TfliteOperator) -> list[Value]:
    container, name = (call.option(field) or "" for field in ("container", "shared_name"))
    call.variables.handles[call.output()] = f"{container}:{name}"
    return []


@converter("READ_VARIABLE")
def read_variable(call: TfliteOperator) -> Value:
    return call.variables.read(_variable(call), type_of(call.output()))


@converter("ASSIGN_VARIABLE")
def assign_variable(call: TfliteOperator) -> list[Value]:
    call.variables.write(_variable(call), call.input(1))
    return []


@converter("CALL_ONCE")
def call_once(call: TfliteOperator) -> list[Value]:
    call.initialize(call.callee("init_subgraph_index"))
    return []
