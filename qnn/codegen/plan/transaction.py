"""Keeps a failed call from leaving a state that later calls would trust.

A call that fails before its first store into the state leaves the state as it was. From that
store to a good end, a byte of the state marks it as unsound, and no call starts while it does.
"""

from collections.abc import Sequence
from typing import Literal

import attrs

from qnn.codegen.plan.outlining import Status
from qnn.codegen.plan.task import Control, Step, Task, flatten
from qnn.codegen.plan.views import Space, View

_UNSOUND = "an earlier call failed after it had changed part of the state; reset the model"


@attrs.frozen(eq=False)
class Mark(Control[Step]):
    """Acts on the mark, which is its condition. Any error so far ends the call first."""

    action: Literal["test", "set", "clear"]
    #: With which `test` fails.
    status: int


def marked(
    steps: Sequence[Task | Control[Task]], mark: View, status: Status
) -> list[Task | Control[Task]]:
    def stores(step: Task | Control[Task]) -> bool:
        results = (view for task in flatten([step]) for view in task.results)
        return any(view.buffer.space is Space.STATE for view in results)

    def act(action: Literal["test", "set", "clear"]) -> Mark[Task]:
        return Mark(action, status.number(_UNSOUND), condition=mark)

    first = next((at for at, step in enumerate(steps) if stores(step)), len(steps))
    return [act("test"), *steps[:first], act("set"), *steps[first:], act("clear")]
