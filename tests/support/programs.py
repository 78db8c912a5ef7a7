"""A small program written in LLVM IR, to test the runtime apart from the code generator."""

import functools

import numpy as np

from qnn.codegen import llvm
from qnn.codegen.jit.call import Binary
from qnn.codegen.program import Program
from qnn.codegen.target import host
from qnn.ir import Tensor
from qnn.target import find_target

ITEMS = 256
SCRATCH = 64

# The input is (jobs, items, delay). Each job adds 1 to each of the first `items` entries of the
# first output, and records in the second the address of the scratch memory that it was handed.
TALLY = """
define internal void @kernel(ptr %io, i32 %begin, i32 %end, ptr %scratch) {
entry:
  %input = load ptr, ptr %io
  %counts.at = getelementptr ptr, ptr %io, i32 1
  %places.at = getelementptr ptr, ptr %io, i32 2
  %delay.at = getelementptr i32, ptr %input, i32 2
  %counts = load ptr, ptr %counts.at
  %places = load ptr, ptr %places.at
  %delay = load i32, ptr %delay.at
  %place = ptrtoint ptr %scratch to i64
  %first = and i32 %begin, 2147483647
  br label %item
item:
  %i = phi i32 [ %first, %entry ], [ %i.next, %record ]
  %count.at = getelementptr i32, ptr %counts, i32 %i
  %count = load volatile i32, ptr %count.at
  store volatile i32 %count, ptr %scratch
  br label %linger
linger:
  %spent = phi i32 [ 0, %item ], [ %spent.next, %linger ]
  %kept = load volatile i32, ptr %scratch
  %spent.next = add i32 %spent, 1
  %again = icmp ult i32 %spent, %delay
  br i1 %again, label %linger, label %record
record:
  %count.next = add i32 %kept, 1
  store volatile i32 %count.next, ptr %count.at
  %place.at = getelementptr i64, ptr %places, i32 %i
  store i64 %place, ptr %place.at
  %i.next = add i32 %i, 1
  %more = icmp ne i32 %i.next, %end
  br i1 %more, label %item, label %done
done:
  ret void
}

define i32 @qnn_run(ptr %constants, ptr %arena, ptr %state, ptr %io, ptr %for, ptr %pool) {
entry:
  %input = load ptr, ptr %io
  %items.at = getelementptr i32, ptr %input, i32 1
  %counts.at = getelementptr ptr, ptr %io, i32 1
  %jobs = load i32, ptr %input
  %items = load i32, ptr %items.at
  %counts = load ptr, ptr %counts.at
  store <256 x i32> zeroinitializer, ptr %counts, align 4
  %too_many = icmp ugt i32 %items, 256
  br i1 %too_many, label %refuse, label %next
next:
  %job = phi i32 [ 0, %entry ], [ %job.next, %alone ], [ %job.next, %together ]
  %job.next = add i32 %job, 1
  %more = icmp ult i32 %job, %jobs
  br i1 %more, label %choose, label %done
choose:
  %serial = icmp eq ptr %for, null
  br i1 %serial, label %alone, label %together
alone:
  call void @kernel(ptr %io, i32 0, i32 %items, ptr %arena)
  br label %next
together:
  call void %for(ptr %pool, ptr @kernel, ptr %io, i32 %items, ptr %arena, i32 64)
  br label %next
done:
  ret i32 0
refuse:
  ret i32 2
}
"""


@functools.cache
def tally_binary():
    empty = np.zeros(0, np.uint8)
    program = Program(
        llvm_ir=TALLY,
        constants=empty,
        initial_state=empty,
        tensor_bytes=0,
        scratch_bytes=SCRATCH,
        errors=("unused", "too many items"),
        steps=(),
        most_threads=ITEMS,
    )
    code = llvm.object_code(TALLY, host.machine_for(find_target("generic")))
    outputs = (Tensor((ITEMS,), "int32"), Tensor((ITEMS,), "int64"))
    return Binary(code, program, (Tensor((3,), "int32"),), outputs)
