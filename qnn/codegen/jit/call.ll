; A model call as a Python built-in function: it checks the arrays, makes the outputs and runs the
; model without the GIL. Arguments that are not exactly right go to a Python function instead.

; The public structures of Python and NumPy. %Head, the part of an object that comes before its
; type, is defined when this file is compiled. layouts.py checks them before `call` is used.
%Array = type {
  %Head,
  ptr,   ; 1 type
  ptr,   ; 2 data
  i32,   ; 3 rank
  ptr,   ; 4 shape
  ptr,   ; 5 strides
  ptr,   ; 6 base
  ptr,   ; 7 dtype
  i32    ; 8 flags
}
%Dtype = type {
  %Head, ptr, ptr, i8, i8,
  i8,    ; 5 byte order
  i8,
  i32    ; 7 type number
}

; These mirror the structures in call.py.
%Port = type {
  ptr,   ; 0 dtype
  i32,   ; 1 rank
  ptr,   ; 2 shape
  ptr    ; 3 array_type
}
%Arena = type {
  i32,   ; 0 whether a call holds it
  ptr,   ; 1 the next arena
  ptr    ; 2 memory
}
%Plan = type {
  ptr,   ; 0 run
  ptr,   ; 1 constants
  ptr,   ; 2 state
  ptr,   ; 3 table, of open sizes and of ticks
  ptr,   ; 4 ports
  i64,   ; 5 inputs
  i64,   ; 6 outputs
  ptr,   ; 7 first_arena
  ptr,   ; 8 add_arena
  ptr,   ; 9 teams, or null for one thread
  i32,   ; 10 team_size
  ptr,   ; 11 fallback
  ptr,   ; 12 errors
  ptr,   ; 13 input_error
  ptr,   ; 14 refuse_outputs
  ptr,   ; 15 hold_team, of pool.ll
  ptr    ; 16 parallel_for
}

declare ptr @PyArray_NewFromDescr(ptr, ptr, i32, ptr, ptr, ptr, i32, ptr)
declare void @PyErr_Clear()
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare void @PyErr_SetObject(ptr, ptr)
declare ptr @PyObject_CallNoArgs(ptr)
declare ptr @PyObject_Vectorcall(ptr, ptr, i64, ptr)
declare ptr @PyTuple_New(i64)
declare ptr @PyTuple_GetItem(ptr, i64)
declare i32 @PyTuple_SetItem(ptr, i64, ptr)
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)

; `self` is an array whose data is the plan.
define ptr @call(ptr %self, ptr %args, i64 %given) nounwind {
entry:
  %plan.at = getelementptr %Array, ptr %self, i64 0, i32 2
  %plan = load ptr, ptr %plan.at
  %table.at = getelementptr %Plan, ptr %plan, i64 0, i32 3
  %ports.at = getelementptr %Plan, ptr %plan, i64 0, i32 4
  %inputs.at = getelementptr %Plan, ptr %plan, i64 0, i32 5
  %outputs.at = getelementptr %Plan, ptr %plan, i64 0, i32 6
  %table = load ptr, ptr %table.at
  %ports = load ptr, ptr %ports.at
  %inputs = load i64, ptr %inputs.at
  %outputs = load i64, ptr %outputs.at
  %arrays = add i64 %inputs, %outputs
  %slots = add i64 %arrays, 1
  %io = alloca ptr, i64 %slots
  %table.slot = getelementptr ptr, ptr %io, i64 %arrays
  store ptr %table, ptr %table.slot
  %counted = icmp eq i64 %given, %inputs
  br i1 %counted, label %next, label %fall_back
next:
  %index = phi i64 [ 0, %entry ], [ %index.next, %accept ]
  %port = getelementptr %Port, ptr %ports, i64 %index
  %slot = getelementptr ptr, ptr %io, i64 %index
  %more = icmp ult i64 %index, %inputs
  br i1 %more, label %check, label %allocate
check:
  %array.at = getelementptr ptr, ptr %args, i64 %index
  %array = load ptr, ptr %array.at
  %fits = call i1 @fits(ptr %array, ptr %port)
  br i1 %fits, label %accept, label %fall_back
accept:
  %data.at = getelementptr %Array, ptr %array, i64 0, i32 2
  %data = load ptr, ptr %data.at
  store ptr %data, ptr %slot
  %index.next = add i64 %index, 1
  br label %next
allocate:
  %result = call ptr @new_outputs(ptr %port, ptr %slot, i64 %outputs)
  %no_memory = icmp eq ptr %result, null
  br i1 %no_memory, label %refuse, label %run
refuse:
  call void @PyErr_Clear()
  %refuse_outputs.at = getelementptr %Plan, ptr %plan, i64 0, i32 14
  %refuse_outputs = load ptr, ptr %refuse_outputs.at
  %raised = call ptr @PyObject_CallNoArgs(ptr %refuse_outputs)
  ret ptr %raised
run:
  %succeeded = call i1 @run(ptr %plan, ptr %io)
  br i1 %succeeded, label %done, label %fail
done:
  ret ptr %result
fail:
  call void @Py_DecRef(ptr %result)
  ret ptr null
fall_back:
  %fallback.at = getelementptr %Plan, ptr %plan, i64 0, i32 11
  %fallback = load ptr, ptr %fallback.at
  %answer = call ptr @PyObject_Vectorcall(ptr %fallback, ptr %args, i64 %given, ptr null)
  ret ptr %answer
}

; Whether an object is a plain, aligned, row-major array of the port's dtype and shape.
define internal i1 @fits(ptr %array, ptr %port) nounwind {
entry:
  %type.at = getelementptr %Array, ptr %array, i64 0, i32 1
  %type = load ptr, ptr %type.at
  %ndarray.at = getelementptr %Port, ptr %port, i64 0, i32 3
  %ndarray = load ptr, ptr %ndarray.at
  %is_array = icmp eq ptr %type, %ndarray
  br i1 %is_array, label %layout, label %no
layout:
  %flags.at = getelementptr %Array, ptr %array, i64 0, i32 8
  %flags = load i32, ptr %flags.at
  %relevant = and i32 %flags, 257  ; C_CONTIGUOUS | ALIGNED
  %dense = icmp eq i32 %relevant, 257
  %rank.at = getelementptr %Array, ptr %array, i64 0, i32 3
  %wanted_rank.at = getelementptr %Port, ptr %port, i64 0, i32 1
  %rank = load i32, ptr %rank.at
  %wanted_rank = load i32, ptr %wanted_rank.at
  %same_rank = icmp eq i32 %rank, %wanted_rank
  %laid_out = and i1 %dense, %same_rank
  br i1 %laid_out, label %element, label %no
element:
  ; An array that was unpickled has a dtype object of its own, so identity is not enough.
  %dtype.at = getelementptr %Array, ptr %array, i64 0, i32 7
  %dtype = load ptr, ptr %dtype.at
  %wanted_dtype = load ptr, ptr %port
  %order.at = getelementptr %Dtype, ptr %dtype, i64 0, i32 5
  %number.at = getelementptr %Dtype, ptr %dtype, i64 0, i32 7
  %wanted_order.at = getelementptr %Dtype, ptr %wanted_dtype, i64 0, i32 5
  %wanted_number.at = getelementptr %Dtype, ptr %wanted_dtype, i64 0, i32 7
  %order = load i8, ptr %order.at
  %number = load i32, ptr %number.at
  %wanted_order = load i8, ptr %wanted_order.at
  %wanted_number = load i32, ptr %wanted_number.at
  %same_order = icmp eq i8 %order, %wanted_order
  %same_number = icmp eq i32 %number, %wanted_number
  %same_dtype = and i1 %same_order, %same_number
  %shape.at = getelementptr %Array, ptr %array, i64 0, i32 4
  %wanted_shape.at = getelementptr %Port, ptr %port, i64 0, i32 2
  %shape = load ptr, ptr %shape.at
  %wanted_shape = load ptr, ptr %wanted_shape.at
  br i1 %same_dtype, label %next, label %no
next:
  %axis = phi i32 [ 0, %element ], [ %axis.next, %compare ]
  %more = icmp ult i32 %axis, %rank
  br i1 %more, label %compare, label %yes
compare:
  %size.at = getelementptr i64, ptr %shape, i32 %axis
  %wanted_size.at = getelementptr i64, ptr %wanted_shape, i32 %axis
  %size = load i64, ptr %size.at
  %wanted_size = load i64, ptr %wanted_size.at
  %axis.next = add i32 %axis, 1
  %same_size = icmp eq i64 %size, %wanted_size
  br i1 %same_size, label %next, label %no
yes:
  ret i1 true
no:
  ret i1 false
}

; Return one new array or a tuple of them, and store the address of each one's data in `slots`.
define internal ptr @new_outputs(ptr %ports, ptr %slots, i64 %count) nounwind {
entry:
  %single = icmp eq i64 %count, 1
  br i1 %single, label %one, label %several
one:
  %only = tail call ptr @new_array(ptr %ports, ptr %slots)
  ret ptr %only
several:
  %tuple = call ptr @PyTuple_New(i64 %count)
  %no_tuple = icmp eq ptr %tuple, null
  br i1 %no_tuple, label %fail, label %next
next:
  %index = phi i64 [ 0, %several ], [ %index.next, %keep ]
  %port = getelementptr %Port, ptr %ports, i64 %index
  %slot = getelementptr ptr, ptr %slots, i64 %index
  %array = call ptr @new_array(ptr %port, ptr %slot)
  %no_array = icmp eq ptr %array, null
  br i1 %no_array, label %fail, label %keep
keep:
  call i32 @PyTuple_SetItem(ptr %tuple, i64 %index, ptr %array)
  %index.next = add i64 %index, 1
  %more = icmp ult i64 %index.next, %count
  br i1 %more, label %next, label %done
done:
  ret ptr %tuple
fail:
  call void @Py_DecRef(ptr %tuple)
  ret ptr null
}

define internal ptr @new_array(ptr %port, ptr %slot) nounwind {
entry:
  %rank.at = getelementptr %Port, ptr %port, i64 0, i32 1
  %shape.at = getelementptr %Port, ptr %port, i64 0, i32 2
  %ndarray.at = getelementptr %Port, ptr %port, i64 0, i32 3
  %ndarray = load ptr, ptr %ndarray.at
  %dtype = load ptr, ptr %port
  %rank = load i32, ptr %rank.at
  %shape = load ptr, ptr %shape.at
  call void @Py_IncRef(ptr %dtype)  ; the array takes this reference
  %array = call ptr @PyArray_NewFromDescr(
      ptr %ndarray, ptr %dtype, i32 %rank, ptr %shape, ptr null, ptr null, i32 0, ptr null)
  %failed = icmp eq ptr %array, null
  br i1 %failed, label %done, label %record
record:
  %data.at = getelementptr %Array, ptr %array, i64 0, i32 2
  %data = load ptr, ptr %data.at
  store ptr %data, ptr %slot
  br label %done
done:
  ret ptr %array
}

; Run the model. If that fails, set a Python exception and return false.
; It reads no Python object, so it also serves where `call` cannot.
define i1 @run(ptr %plan, ptr %io) nounwind {
entry:
  %arena = call ptr @hold_arena(ptr %plan)
  %no_arena = icmp eq ptr %arena, null
  br i1 %no_arena, label %fail, label %start
start:
  %constants.at = getelementptr %Plan, ptr %plan, i64 0, i32 1
  %state.at = getelementptr %Plan, ptr %plan, i64 0, i32 2
  %teams.at = getelementptr %Plan, ptr %plan, i64 0, i32 9
  %team_size.at = getelementptr %Plan, ptr %plan, i64 0, i32 10
  %memory.at = getelementptr %Arena, ptr %arena, i64 0, i32 2
  %model = load ptr, ptr %plan
  %constants = load ptr, ptr %constants.at
  %state = load ptr, ptr %state.at
  %teams = load ptr, ptr %teams.at
  %team_size = load i32, ptr %team_size.at
  %memory = load ptr, ptr %memory.at
  %no_teams = icmp eq ptr %teams, null
  br i1 %no_teams, label %go, label %gather
gather:
  %hold_team.at = getelementptr %Plan, ptr %plan, i64 0, i32 15
  %hold_team = load ptr, ptr %hold_team.at
  %held = call ptr %hold_team(ptr %teams, i32 %team_size)
  br label %go
go:
  %team = phi ptr [ null, %start ], [ %held, %gather ]
  %alone = icmp eq ptr %team, null
  %spread.at = getelementptr %Plan, ptr %plan, i64 0, i32 16
  %spread = load ptr, ptr %spread.at
  %parallel_for = select i1 %alone, ptr null, ptr %spread
  %thread = call ptr @PyEval_SaveThread()
  %status = call i32 %model(
      ptr %constants, ptr %memory, ptr %state, ptr %io, ptr %parallel_for, ptr %team)
  store atomic i32 0, ptr %arena release, align 4
  br i1 %alone, label %finish, label %dismiss
dismiss:
  store atomic i32 0, ptr %team release, align 4
  br label %finish
finish:
  call void @PyEval_RestoreThread(ptr %thread)
  %succeeded = icmp eq i32 %status, 0
  br i1 %succeeded, label %done, label %raise
done:
  ret i1 true
raise:
  %errors.at = getelementptr %Plan, ptr %plan, i64 0, i32 12
  %errors = load ptr, ptr %errors.at
  %number = zext i32 %status to i64
  %index = sub i64 %number, 1
  %message = call ptr @PyTuple_GetItem(ptr %errors, i64 %index)
  %input_error.at = getelementptr %Plan, ptr %plan, i64 0, i32 13
  %input_error = load ptr, ptr %input_error.at
  call void @PyErr_SetObject(ptr %input_error, ptr %message)
  br label %fail
fail:
  ret i1 false
}

; Take the first free arena, having Python add one if all are held. Return null if it cannot.
define internal ptr @hold_arena(ptr %plan) nounwind {
entry:
  %first_arena.at = getelementptr %Plan, ptr %plan, i64 0, i32 7
  %first_arena = load ptr, ptr %first_arena.at
  br label %next
next:
  %link = phi ptr [ %first_arena, %entry ], [ %following, %try ], [ %first_arena, %retry ]
  %arena = load atomic ptr, ptr %link acquire, align 8
  %none = icmp eq ptr %arena, null
  br i1 %none, label %grow, label %try
try:
  %following = getelementptr %Arena, ptr %arena, i64 0, i32 1
  %busy = atomicrmw xchg ptr %arena, i32 1 acquire
  %free = icmp eq i32 %busy, 0
  br i1 %free, label %done, label %next
grow:
  %add_arena.at = getelementptr %Plan, ptr %plan, i64 0, i32 8
  %add_arena = load ptr, ptr %add_arena.at
  %answer = call ptr @PyObject_CallNoArgs(ptr %add_arena)
  %raised = icmp eq ptr %answer, null
  br i1 %raised, label %done, label %retry
retry:
  call void @Py_DecRef(ptr %answer)
  br label %next
done:
  ret ptr %arena
}

; The clock of timed programs.
define i64 @ticks() nounwind {
  %now = call i64 @llvm.readcyclecounter()
  ret i64 %now
}
