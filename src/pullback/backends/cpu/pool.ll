; The thread pool's native half; pool.py creates its state and threads.
;
; A launch deals the tasks out in equal runs, one for each thread, so that a thread meets the same
; part of a tensor in one kernel after another. A thread that finishes its run steals from the
; others, so no launch waits for a worker to wake. Which thread runs a task never affects a result.
;
; A task is claimed by lowering a `remaining`. The job cannot end before that task does, so its
; fields are read only after the claim.
;
; `pending` is twice the number of tasks that are not done, plus 1 once the caller has gone to sleep.
; So one atomic step both ends the job and tells its last thread whether to wake the caller.

; Each is two cache lines. Keep them in step with pool.py.
%Pool = type { i64, i64, ptr, ptr, i64, [3 x ptr], i64, [7 x i64] }
;              threads, busy, kernel, arguments, active, OpenMP's functions or null; pending
%Seat = type { i64, i64, i64, ptr, ptr, i64, [10 x i64] }
;              remaining, end, sleeping, lock, pool, index

declare i32 @acquire_lock(ptr, i32)  ; The lock, and whether to wait.
declare void @release_lock(ptr)

define internal ptr @seat(ptr %pool, i64 %index) {
  %seats = getelementptr %Pool, ptr %pool, i64 1
  %seat = getelementptr %Seat, ptr %seats, i64 %index
  ret ptr %seat
}

define internal ptr @callers_lock(ptr %pool) {
  %seat = call ptr @seat(ptr %pool, i64 0)
  %lock.p = getelementptr %Seat, ptr %seat, i64 0, i32 3
  %lock = load ptr, ptr %lock.p
  ret ptr %lock
}

; Runs what remains of one seat's tasks, and counts them as done.
define internal void @empty_seat(ptr %pool, ptr %seat) {
entry:
  %end.p = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %kernel.p = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %arguments.p = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %pending.p = getelementptr %Pool, ptr %pool, i64 0, i32 6
  br label %look
look:
  %ran = phi i64 [0, %entry], [%ran, %claim], [%ran.next, %run]
  %remaining = load atomic i64, ptr %seat seq_cst, align 8
  %any = icmp sgt i64 %remaining, 0
  br i1 %any, label %claim, label %finish
claim:
  %fewer = sub i64 %remaining, 1
  %exchange = cmpxchg ptr %seat, i64 %remaining, i64 %fewer seq_cst seq_cst
  %claimed = extractvalue { i64, i1 } %exchange, 1
  br i1 %claimed, label %run, label %look
run:
  %end = load i64, ptr %end.p
  %kernel = load ptr, ptr %kernel.p
  %arguments = load ptr, ptr %arguments.p
  %task = sub i64 %end, %remaining
  %task.end = add i64 %task, 1
  call void %kernel(ptr %arguments, i64 %task, i64 %task.end)
  %ran.next = add i64 %ran, 1
  br label %look
finish:
  %idle = icmp eq i64 %ran, 0
  br i1 %idle, label %return, label %count
count:
  %twice = shl i64 %ran, 1
  %before = atomicrmw sub ptr %pending.p, i64 %twice seq_cst
  %pending = sub i64 %before, %twice
  %awaited = icmp eq i64 %pending, 1
  br i1 %awaited, label %wake, label %return
wake:
  %lock = call ptr @callers_lock(ptr %pool)
  call void @release_lock(ptr %lock)
  br label %return
return:
  ret void
}

; Empties every seat in use, starting with the thread's own.
define internal void @work(ptr %pool, i64 %own) {
entry:
  %active.p = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %active = load atomic i64, ptr %active.p seq_cst, align 8
  br label %next
next:
  %step = phi i64 [0, %entry], [%step.next, %next]
  %ahead = add i64 %own, %step
  %index = urem i64 %ahead, %active
  %seat = call ptr @seat(ptr %pool, i64 %index)
  call void @empty_seat(ptr %pool, ptr %seat)
  %step.next = add i64 %step, 1
  %more = icmp ult i64 %step.next, %active
  br i1 %more, label %next, label %return
return:
  ret void
}

; A worker spins for a few hundred microseconds, which spans the gaps between eager ops, and then
; sleeps on its lock. Whoever clears `sleeping` for it owes that lock one release.
define void @worker(ptr %seat) {
entry:
  %sleeping.p = getelementptr %Seat, ptr %seat, i64 0, i32 2
  %lock.p = getelementptr %Seat, ptr %seat, i64 0, i32 3
  %pool.p = getelementptr %Seat, ptr %seat, i64 0, i32 4
  %index.p = getelementptr %Seat, ptr %seat, i64 0, i32 5
  %lock = load ptr, ptr %lock.p
  %pool = load ptr, ptr %pool.p
  %index = load i64, ptr %index.p
  br label %look
look:
  %spins = phi i64 [0, %entry], [0, %run], [%spins.next, %spin], [0, %cancel], [0, %sleep]
  %remaining = load atomic i64, ptr %seat seq_cst, align 8
  %any = icmp sgt i64 %remaining, 0
  br i1 %any, label %run, label %spin
run:
  call void @work(ptr %pool, i64 %index)
  br label %look
spin:
  call void @pause()
  %spins.next = add i64 %spins, 1
  %patient = icmp ult i64 %spins, 10000
  br i1 %patient, label %look, label %announce
announce:
  store atomic i64 1, ptr %sleeping.p seq_cst, align 8
  %late = load atomic i64, ptr %seat seq_cst, align 8
  %arrived = icmp sgt i64 %late, 0
  br i1 %arrived, label %cancel, label %sleep
cancel:
  %was = atomicrmw xchg ptr %sleeping.p, i64 0 seq_cst
  %unnoticed = icmp eq i64 %was, 1
  br i1 %unnoticed, label %look, label %sleep
sleep:
  call i32 @acquire_lock(ptr %lock, i32 1)
  br label %look
}

; What each thread of a borrowed OpenMP team runs, in place of a worker.
define internal void @member(ptr %pool) {
  %number.p = getelementptr %Pool, ptr %pool, i64 0, i32 5, i64 1
  %number = load ptr, ptr %number.p
  %own = call i32 %number()
  %index = zext i32 %own to i64
  call void @work(ptr %pool, i64 %index)
  ret void
}

; Gives a seat its run of tasks, and wakes its worker.
define internal void @deal(ptr %pool, i64 %index, i64 %tasks, i64 %active) {
entry:
  %seat = call ptr @seat(ptr %pool, i64 %index)
  %end.p = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %sleeping.p = getelementptr %Seat, ptr %seat, i64 0, i32 2
  %lock.p = getelementptr %Seat, ptr %seat, i64 0, i32 3
  %before = mul i64 %tasks, %index
  %through = add i64 %before, %tasks
  %first = udiv i64 %before, %active
  %end = udiv i64 %through, %active
  %count = sub i64 %end, %first
  store i64 %end, ptr %end.p
  store atomic i64 %count, ptr %seat seq_cst, align 8
  %was = atomicrmw xchg ptr %sleeping.p, i64 0 seq_cst
  %asleep = icmp eq i64 %was, 1
  br i1 %asleep, label %wake, label %return
wake:
  %lock = load ptr, ptr %lock.p
  call void @release_lock(ptr %lock)
  br label %return
return:
  ret void
}

; Waits for the last tasks. After a while it sleeps, in case their thread needs this core.
define internal void @await(ptr %pool) {
entry:
  %pending.p = getelementptr %Pool, ptr %pool, i64 0, i32 6
  br label %look
look:
  %spins = phi i64 [0, %entry], [%spins.next, %spin]
  %pending = load atomic i64, ptr %pending.p seq_cst, align 8
  %finished = icmp eq i64 %pending, 0
  br i1 %finished, label %return, label %spin
spin:
  call void @pause()
  %spins.next = add i64 %spins, 1
  %patient = icmp ult i64 %spins, 10000
  br i1 %patient, label %look, label %announce
announce:
  %late = atomicrmw add ptr %pending.p, i64 1 seq_cst
  %ended = icmp eq i64 %late, 0
  br i1 %ended, label %return, label %sleep
sleep:
  %lock = call ptr @callers_lock(ptr %pool)
  call i32 @acquire_lock(ptr %lock, i32 1)
  br label %return
return:
  ret void
}

; Runs all tasks of a kernel. If another Python thread has the pool, this one works alone.
define internal void @launch(ptr %pool, ptr %kernel, ptr %arguments, i64 %tasks) {
entry:
  %busy.p = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %kernel.p = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %arguments.p = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %active.p = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %pending.p = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %threads = load atomic i64, ptr %pool seq_cst, align 8
  %few = icmp ult i64 %tasks, %threads
  %active = select i1 %few, i64 %tasks, i64 %threads
  %several = icmp ugt i64 %active, 1
  br i1 %several, label %take, label %alone
take:
  %was = atomicrmw xchg ptr %busy.p, i64 1 seq_cst
  %free = icmp eq i64 %was, 0
  br i1 %free, label %publish, label %alone
alone:
  call void %kernel(ptr %arguments, i64 0, i64 %tasks)
  ret void
publish:
  store ptr %kernel, ptr %kernel.p
  store ptr %arguments, ptr %arguments.p
  %twice = shl i64 %tasks, 1
  store atomic i64 %twice, ptr %pending.p monotonic, align 8
  store atomic i64 %active, ptr %active.p monotonic, align 8
  br label %next
next:
  %index = phi i64 [0, %publish], [%index.next, %next]
  call void @deal(ptr %pool, i64 %index, i64 %tasks, i64 %active)
  %index.next = add i64 %index, 1
  %more = icmp ult i64 %index.next, %active
  br i1 %more, label %next, label %join
join:
  %parallel.p = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %parallel = load ptr, ptr %parallel.p
  %has.workers = icmp eq ptr %parallel, null
  br i1 %has.workers, label %help, label %borrow
help:
  call void @work(ptr %pool, i64 0)
  call void @await(ptr %pool)
  br label %return
borrow:
  call void %parallel(ptr @member, ptr %pool, i32 0, i32 0)  ; The usual team, and no flags.
  br label %return
return:
  store atomic i64 0, ptr %busy.p release, align 8
  ret void
}

; Runs `count` > 0 kernels in turn. Each has a place in `words` at which its arguments start.
%Step = type { ptr, i64, i64 }
;              kernel, place, tasks
define void @launch_all(ptr %pool, ptr %steps, i64 %count, ptr %words) {
entry:
  br label %next
next:
  %index = phi i64 [0, %entry], [%index.next, %next]
  %kernel.p = getelementptr %Step, ptr %steps, i64 %index, i32 0
  %place.p = getelementptr %Step, ptr %steps, i64 %index, i32 1
  %tasks.p = getelementptr %Step, ptr %steps, i64 %index, i32 2
  %kernel = load ptr, ptr %kernel.p
  %place = load i64, ptr %place.p
  %tasks = load i64, ptr %tasks.p
  %arguments = getelementptr i64, ptr %words, i64 %place
  call void @launch(ptr %pool, ptr %kernel, ptr %arguments, i64 %tasks)
  %index.next = add i64 %index, 1
  %more = icmp ult i64 %index.next, %count
  br i1 %more, label %next, label %return
return:
  ret void
}

; The built-in function `launch(arrays, stream)` of one bound kernel. Through ctypes, a call would
; cost more than all the rest of a small op. `self` holds the name "address", a %Bound and None.
; The words are the slot of each buffer, and then the arguments, with offsets in place of addresses.
%Bound = type { ptr, ptr, i64, i64, [0 x i64] }
;               pool, kernel, tasks, buffers, words
declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PySequence_GetItem(ptr, i64)
declare ptr @PyObject_GetAttr(ptr, ptr)
declare i64 @PyLong_AsLongLong(ptr)
declare ptr @PyBytes_FromStringAndSize(ptr, i64)
declare ptr @PyBytes_AsString(ptr)
declare i64 @PyBytes_Size(ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)

define ptr @launch_bound(ptr %self, ptr %given, i64 %count) {
entry:
  %name = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %template = call ptr @PyTuple_GetItem(ptr %self, i64 1)
  %arrays = load ptr, ptr %given
  %start = call ptr @PyBytes_AsString(ptr %template)
  %size = call i64 @PyBytes_Size(ptr %template)
  %copy = call ptr @PyBytes_FromStringAndSize(ptr %start, i64 %size)
  %no.copy = icmp eq ptr %copy, null
  br i1 %no.copy, label %fail, label %read
read:
  %bound = call ptr @PyBytes_AsString(ptr %copy)
  %kernel.p = getelementptr %Bound, ptr %bound, i64 0, i32 1
  %tasks.p = getelementptr %Bound, ptr %bound, i64 0, i32 2
  %buffers.p = getelementptr %Bound, ptr %bound, i64 0, i32 3
  %slots = getelementptr %Bound, ptr %bound, i64 0, i32 4
  %buffers = load i64, ptr %buffers.p
  %arguments = getelementptr i64, ptr %slots, i64 %buffers
  br label %next
next:
  %index = phi i64 [0, %read], [%index.next, %add]
  %more = icmp ult i64 %index, %buffers
  br i1 %more, label %find, label %run
find:
  %slot.p = getelementptr i64, ptr %slots, i64 %index
  %slot = load i64, ptr %slot.p
  %array = call ptr @PySequence_GetItem(ptr %arrays, i64 %slot)
  %no.array = icmp eq ptr %array, null
  br i1 %no.array, label %fail, label %ask
ask:
  %number = call ptr @PyObject_GetAttr(ptr %array, ptr %name)
  call void @Py_DecRef(ptr %array)
  %no.number = icmp eq ptr %number, null
  br i1 %no.number, label %fail, label %add
add:
  %address = call i64 @PyLong_AsLongLong(ptr %number)
  call void @Py_DecRef(ptr %number)
  %word.p = getelementptr i64, ptr %arguments, i64 %index
  %offset = load i64, ptr %word.p
  %word = add i64 %address, %offset
  store i64 %word, ptr %word.p
  %index.next = add i64 %index, 1
  br label %next
run:
  %pool = load ptr, ptr %bound
  %kernel = load ptr, ptr %kernel.p
  %tasks = load i64, ptr %tasks.p
  %thread = call ptr @PyEval_SaveThread()
  call void @launch(ptr %pool, ptr %kernel, ptr %arguments, i64 %tasks)
  call void @PyEval_RestoreThread(ptr %thread)
  call void @Py_DecRef(ptr %copy)
  %none = call ptr @PyTuple_GetItem(ptr %self, i64 2)
  call void @Py_IncRef(ptr %none)
  ret ptr %none
fail:
  call void @Py_DecRef(ptr %copy)
  ret ptr null
}
