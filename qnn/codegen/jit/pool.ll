; The thread pool. A team is one caller and its workers, and serves one model call at a time.
;
; Each member has a share of a job: a range of items in one atomic word. It works from the front
; of its own share, so that it meets the same data in every call, then steals from the back of
; the others. Nobody waits for a member that holds no items, so a worker may be asleep,
; descheduled or never started.
;
; A job's fields are read only after claiming items of it. The job cannot end before those items
; do, so a worker that comes late never sees stale fields.
;
; Threads and locks are Python's own, which are portable and need no GIL.

%Member = type {
  i64,        ; 0 the share: begin | end << 32
  ptr,        ; 1 the job's kernel
  ptr,        ; 2 the job's args
  ptr,        ; 3 the job's scratch
  i32,        ; 4 the job's scratch_size
  i32,        ; 5 the job's grain: the fewest items worth a claim
  i32,        ; 6 whether the worker is asleep
  i32,        ; 7 its index in the team
  ptr,        ; 8 the lock that it sleeps on
  ptr,        ; 9 its team
  [64 x i8]   ; processors fetch cache lines in pairs
}

%Team = type {
  i32,           ; 0 whether a call holds the team
  i32,           ; 1 the number of members, or 0 until the workers are started
  [120 x i8],
  i32,           ; 3 all the items that workers have ever finished, modulo 2^32
  [124 x i8],
  [0 x %Member]  ; 5 the caller, then the workers
}

declare i64 @PyThread_start_new_thread(ptr, ptr)
declare ptr @PyThread_allocate_lock()
declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare i32 @yield_core()
declare i32 @llvm.umin.i32(i32, i32)
declare i32 @llvm.umax.i32(i32, i32)

; Take the first free team of a null-terminated list, or return null. The caller holds the GIL.
define ptr @hold_team(ptr %teams, i32 %size) nounwind {
entry:
  br label %next
next:
  %cell = phi ptr [ %teams, %entry ], [ %following, %try ]
  %team = load ptr, ptr %cell
  %none = icmp eq ptr %team, null
  br i1 %none, label %done, label %try
try:
  %following = getelementptr ptr, ptr %cell, i64 1
  %busy = atomicrmw xchg ptr %team, i32 1 acquire
  %free = icmp eq i32 %busy, 0
  br i1 %free, label %held, label %next
held:
  %size.at = getelementptr %Team, ptr %team, i64 0, i32 1
  %members = load i32, ptr %size.at
  %started = icmp ne i32 %members, 0
  br i1 %started, label %done, label %start
start:
  store i32 %size, ptr %size.at
  br label %hire
hire:
  %index = phi i32 [ 1, %start ], [ %index.next, %hire ]
  %member = getelementptr %Team, ptr %team, i64 0, i32 5, i32 %index
  %index.at = getelementptr %Member, ptr %member, i64 0, i32 7
  %team.at = getelementptr %Member, ptr %member, i64 0, i32 9
  store i32 %index, ptr %index.at
  store ptr %team, ptr %team.at
  call i64 @PyThread_start_new_thread(ptr @worker, ptr %member)
  %index.next = add i32 %index, 1
  %more = icmp ult i32 %index.next, %size
  br i1 %more, label %hire, label %done
done:
  ret ptr %team
}

define void @parallel_for(
    ptr %team, ptr %kernel, ptr %args, i32 %count, ptr %scratch, i32 %scratch_size) nounwind {
entry:
  %size.at = getelementptr %Team, ptr %team, i64 0, i32 1
  %finished.at = getelementptr %Team, ptr %team, i64 0, i32 3
  %caller = getelementptr %Team, ptr %team, i64 0, i32 5
  %size = load i32, ptr %size.at
  %before = load atomic i32, ptr %finished.at monotonic, align 4
  %all = add i32 %before, %count
  %each = udiv i32 %count, %size
  %spare = urem i32 %count, %size
  %eighth = lshr i32 %each, 3
  %grain = add i32 %eighth, 1
  br label %deal
deal:
  ; The caller's share comes last, so that no worker steals from it before having its own.
  %dealt = phi i32 [ %size, %entry ], [ %index, %deal ]
  %end = phi i32 [ %count, %entry ], [ %begin, %deal ]
  %index = sub i32 %dealt, 1
  %even = mul i32 %index, %each
  %extra = call i32 @llvm.umin.i32(i32 %index, i32 %spare)
  %begin = add i32 %even, %extra
  %member = getelementptr %Member, ptr %caller, i32 %index
  %kernel.at = getelementptr %Member, ptr %member, i64 0, i32 1
  %args.at = getelementptr %Member, ptr %member, i64 0, i32 2
  %scratch.at = getelementptr %Member, ptr %member, i64 0, i32 3
  %scratch_size.at = getelementptr %Member, ptr %member, i64 0, i32 4
  %grain.at = getelementptr %Member, ptr %member, i64 0, i32 5
  store ptr %kernel, ptr %kernel.at
  store ptr %args, ptr %args.at
  store ptr %scratch, ptr %scratch.at
  store i32 %scratch_size, ptr %scratch_size.at
  store atomic i32 %grain, ptr %grain.at monotonic, align 4
  %begin.wide = zext i32 %begin to i64
  %end.wide = zext i32 %end to i64
  %end.high = shl i64 %end.wide, 32
  %share = or i64 %end.high, %begin.wide
  store atomic i64 %share, ptr %member release, align 8
  %last = icmp eq i32 %index, 0
  br i1 %last, label %rouse, label %deal
rouse:
  %busy = call i32 @llvm.umin.i32(i32 %size, i32 %count)
  call void @wake(ptr %caller, i32 %busy)
  br label %work
work:
  ; `left` is where the workers' count must get to, given what the caller has done itself.
  %owner = phi i32 [ 0, %rouse ], [ %owner, %work ], [ %owner.next, %move_on ]
  %resumed = phi i1 [ false, %rouse ], [ true, %work ], [ false, %move_on ]
  %goal = phi i32 [ %all, %rouse ], [ %left, %work ], [ %left, %move_on ]
  %from = getelementptr %Member, ptr %caller, i32 %owner
  %stealing = icmp ne i32 %owner, 0
  %items = call i32 @run_some(ptr %from, i32 0, i1 %stealing, i1 %resumed)
  %left = sub i32 %goal, %items
  %drained = icmp eq i32 %items, 0
  br i1 %drained, label %move_on, label %work
move_on:
  %owner.next = add i32 %owner, 1
  %others = icmp ult i32 %owner.next, %busy
  br i1 %others, label %work, label %join
join:
  %spins = phi i32 [ 0, %move_on ], [ %spins.next, %wait ]
  %finished = load atomic i32, ptr %finished.at acquire, align 4
  %complete = icmp eq i32 %finished, %left
  br i1 %complete, label %done, label %wait
wait:
  %spins.next = call i32 @back_off(i32 %spins)
  br label %join
done:
  ret void
}

; Wake the sleepers among the first `count` members. One that is just dozing off is missed until
; the next job, and its share is stolen.
define internal void @wake(ptr %members, i32 %count) nounwind {
entry:
  br label %next
next:
  %previous = phi i32 [ 0, %entry ], [ %index, %look ], [ %index, %release ]
  %index = add i32 %previous, 1
  %more = icmp ult i32 %index, %count
  br i1 %more, label %look, label %done
look:
  %asleep.at = getelementptr %Member, ptr %members, i32 %index, i32 6
  %asleep = load atomic i32, ptr %asleep.at acquire, align 4
  %awake = icmp eq i32 %asleep, 0
  br i1 %awake, label %next, label %release
release:
  store atomic i32 0, ptr %asleep.at monotonic, align 4
  %lock.at = getelementptr %Member, ptr %members, i32 %index, i32 8
  %lock = load ptr, ptr %lock.at
  call void @PyThread_release_lock(ptr %lock)
  br label %next
done:
  ret void
}

; Claim half of what is left of a member's share, and run it. Return the number of items. `again`
; says that the runner's last claim was of the same share and job.
define internal i32 @run_some(ptr %member, i32 %runner, i1 %from_back, i1 %again) nounwind {
entry:
  br label %look
look:
  %share = load atomic i64, ptr %member monotonic, align 8
  %begin = trunc i64 %share to i32
  %end.wide = lshr i64 %share, 32
  %end = trunc i64 %end.wide to i32
  %left = sub i32 %end, %begin
  %empty = icmp eq i32 %left, 0
  br i1 %empty, label %none, label %claim
claim:
  %grain.at = getelementptr %Member, ptr %member, i64 0, i32 5
  %grain = load atomic i32, ptr %grain.at monotonic, align 4
  %kept = lshr i32 %left, 1
  %half = sub i32 %left, %kept
  %wanted = call i32 @llvm.umax.i32(i32 %half, i32 %grain)
  %items = call i32 @llvm.umin.i32(i32 %wanted, i32 %left)
  %items.low = zext i32 %items to i64
  %items.high = shl i64 %items.low, 32
  %without_front = add i64 %share, %items.low
  %without_back = sub i64 %share, %items.high
  %rest = select i1 %from_back, i64 %without_back, i64 %without_front
  %outcome = cmpxchg ptr %member, i64 %share, i64 %rest acquire monotonic
  %won = extractvalue { i64, i1 } %outcome, 1
  br i1 %won, label %run, label %look
run:
  %back = sub i32 %end, %items
  %first = select i1 %from_back, i32 %back, i32 %begin
  %stop = add i32 %first, %items
  %kernel.at = getelementptr %Member, ptr %member, i64 0, i32 1
  %args.at = getelementptr %Member, ptr %member, i64 0, i32 2
  %scratch.at = getelementptr %Member, ptr %member, i64 0, i32 3
  %scratch_size.at = getelementptr %Member, ptr %member, i64 0, i32 4
  %kernel = load ptr, ptr %kernel.at
  %args = load ptr, ptr %args.at
  %scratch = load ptr, ptr %scratch.at
  %scratch_size = load i32, ptr %scratch_size.at
  %stride = zext i32 %scratch_size to i64
  %runner.wide = zext i32 %runner to i64
  %offset = mul i64 %stride, %runner.wide
  %own_scratch = getelementptr i8, ptr %scratch, i64 %offset
  %resumed = or i32 %first, -2147483648
  %front = select i1 %again, i32 %resumed, i32 %first
  %marked = select i1 %from_back, i32 %first, i32 %front
  call void %kernel(ptr %args, i32 %marked, i32 %stop, ptr %own_scratch)
  ret i32 %items
none:
  ret i32 0
}

define internal void @worker(ptr %me) nounwind {
entry:
  %asleep.at = getelementptr %Member, ptr %me, i64 0, i32 6
  %index.at = getelementptr %Member, ptr %me, i64 0, i32 7
  %lock.at = getelementptr %Member, ptr %me, i64 0, i32 8
  %team.at = getelementptr %Member, ptr %me, i64 0, i32 9
  %index = load i32, ptr %index.at
  %team = load ptr, ptr %team.at
  %size.at = getelementptr %Team, ptr %team, i64 0, i32 1
  %finished.at = getelementptr %Team, ptr %team, i64 0, i32 3
  %size = load i32, ptr %size.at
  ; Only the caller visits every share. If all did, the visits would cost more than they save.
  %neighbours = call i32 @llvm.umin.i32(i32 %size, i32 4)
  %lock = call ptr @PyThread_allocate_lock()
  %failed = icmp eq ptr %lock, null
  br i1 %failed, label %quit, label %ready
ready:
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  store ptr %lock, ptr %lock.at
  br label %own
own:
  %sum = phi i32 [ 0, %ready ], [ %sum.next, %own ], [ 0, %report ], [ 0, %idle ], [ 0, %sleep ]
  %again = icmp ne i32 %sum, 0
  %items = call i32 @run_some(ptr %me, i32 %index, i1 false, i1 %again)
  %sum.next = add i32 %sum, %items
  %drained = icmp eq i32 %items, 0
  br i1 %drained, label %tally, label %own
tally:
  %nothing = icmp eq i32 %sum, 0
  br i1 %nothing, label %steal, label %report
report:
  %done = phi i32 [ %sum, %tally ], [ %stolen, %steal ]
  atomicrmw add ptr %finished.at, i32 %done release
  br label %own
steal:
  %distance = phi i32 [ 1, %tally ], [ %distance.next, %move_on ]
  %ahead = add i32 %index, %distance
  %victim = urem i32 %ahead, %size
  %from = getelementptr %Team, ptr %team, i64 0, i32 5, i32 %victim
  %stolen = call i32 @run_some(ptr %from, i32 %index, i1 true, i1 false)
  %bare = icmp eq i32 %stolen, 0
  br i1 %bare, label %move_on, label %report
move_on:
  %distance.next = add i32 %distance, 1
  %more = icmp ult i32 %distance.next, %neighbours
  br i1 %more, label %steal, label %rest
rest:
  %seen = load atomic i64, ptr %me monotonic, align 8
  br label %idle
idle:
  ; Any change shows that jobs are still coming, even if the share was stolen before it was seen.
  %spins = phi i32 [ 0, %rest ], [ %spins.next, %wait ]
  %share = load atomic i64, ptr %me monotonic, align 8
  %begin = and i64 %share, 4294967295
  %end = lshr i64 %share, 32
  %has_items = icmp ne i64 %begin, %end
  %changed = icmp ne i64 %share, %seen
  %stirred = or i1 %has_items, %changed
  br i1 %stirred, label %own, label %wait
wait:
  %spins.next = call i32 @back_off(i32 %spins)
  %patient = icmp ult i32 %spins.next, 32768
  br i1 %patient, label %idle, label %sleep
sleep:
  store atomic i32 1, ptr %asleep.at release, align 4
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %own
quit:
  ret void
}

; One turn of a spin loop. Now and then it offers the core, since the awaited thread may need it.
define internal i32 @back_off(i32 %spins) nounwind {
entry:
  call void @pause()
  %spins.next = add i32 %spins, 1
  %phase = and i32 %spins.next, 2047
  %due = icmp eq i32 %phase, 0
  br i1 %due, label %yield, label %done
yield:
  call i32 @yield_core()
  br label %done
done:
  ret i32 %spins.next
}
