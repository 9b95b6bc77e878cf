; A handler for XLA's foreign function interface, which shares out a routine's tasks among XLA's own threads.
; The types are the leading fields of the structures in xla/ffi/api/c_api.h. ffi.py compares them with that header.

%Version = type { i64, ptr, i32, i32 }            ; size, extensions, major, minor
%Metadata = type { i64, %Version, i32 }           ; size, version, traits
%Extension = type { i64, i32, ptr, ptr }          ; size, type, next, metadata
%Buffer = type { i64, ptr, i32, ptr }             ; size, extensions, dtype, data
%Buffers = type { i64, ptr, i64, ptr, ptr }       ; size, extensions, count, types, buffers
%Frame = type { i64, ptr, ptr, ptr, i32, %Buffers, %Buffers } ; size, extensions, API, context, stage, inputs, outputs
%Api = type { i64, ptr, %Version, ptr, [12 x ptr] } ; size, extensions, version, internals, functions
%Schedule = type { i64, ptr, ptr, ptr, ptr }      ; size, extensions, context, function, argument
%Destroy = type { i64, ptr, ptr }                 ; size, extensions, error

; A helper may start after the call has returned, so the job lives on the heap until its last user has left.
%Job = type { i64, i64, i64, [2 x ptr], ptr, i64 } ; tasks begun, tasks ended, users, lists of buffers, function, tasks

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @sched_yield()

define ptr @sennit_nothing(ptr %frame) {
  %error = call ptr @sennit_run(ptr %frame, ptr null, i64 0, i64 1)
  ret ptr %error
}

define ptr @sennit_run(ptr %frame, ptr %task, i64 %tasks, i64 %threads) {
entry:
  %own.job = alloca %Job
  %extension.at = getelementptr %Frame, ptr %frame, i32 0, i32 1
  %extension = load ptr, ptr %extension.at
  %is.plain = icmp eq ptr %extension, null
  br i1 %is.plain, label %run, label %look
look:
  %type.at = getelementptr %Extension, ptr %extension, i32 0, i32 1
  %type = load i32, ptr %type.at
  %asks.for.metadata = icmp eq i32 %type, 1
  br i1 %asks.for.metadata, label %describe, label %run
describe:
  %metadata.at = getelementptr %Extension, ptr %extension, i32 0, i32 3
  %metadata = load ptr, ptr %metadata.at
  %version.at = getelementptr %Metadata, ptr %metadata, i32 0, i32 1
  store %Version { i64 24, ptr null, i32 0, i32 3 }, ptr %version.at
  %traits.at = getelementptr %Metadata, ptr %metadata, i32 0, i32 2
  store i32 0, ptr %traits.at
  ret ptr null
run:
  %is.empty = icmp eq i64 %tasks, 0
  br i1 %is.empty, label %end, label %choose
choose:
  %is.shared = icmp sgt i64 %threads, 1
  br i1 %is.shared, label %allocate, label %alone
allocate:
  %job.end = getelementptr %Job, ptr null, i32 1
  %job.size = ptrtoint ptr %job.end to i64
  %job = call ptr @malloc(i64 %job.size)
  %has.failed = icmp eq ptr %job, null
  br i1 %has.failed, label %alone, label %together
together:
  call void @describe_job(ptr %job, ptr %frame, ptr %task, i64 %tasks)
  call void @call_helpers(ptr %frame, ptr %job, i64 %threads)
  call void @work(ptr %job)
  call void @wait(ptr %job, i64 %tasks)
  call void @leave(ptr %job)
  br label %end
alone: ; With no helpers, the job can live on the stack.
  call void @describe_job(ptr %own.job, ptr %frame, ptr %task, i64 %tasks)
  call void @work(ptr %own.job)
  br label %end
end:
  ret ptr null
}

define internal void @describe_job(ptr %job, ptr %frame, ptr %task, i64 %tasks) {
  %inputs = getelementptr %Frame, ptr %frame, i32 0, i32 5, i32 4
  %outputs = getelementptr %Frame, ptr %frame, i32 0, i32 6, i32 4
  %with.inputs = insertvalue %Job { i64 0, i64 0, i64 1, [2 x ptr] poison, ptr null, i64 0 }, ptr %inputs, 3, 0
  %with.outputs = insertvalue %Job %with.inputs, ptr %outputs, 3, 1
  %with.task = insertvalue %Job %with.outputs, ptr %task, 4
  %contents = insertvalue %Job %with.task, i64 %tasks, 5
  store %Job %contents, ptr %job
  ret void
}

; The frame outlives every task, so a task may look its buffers up.
define ptr @sennit_data(ptr %buffers.at, i64 %number) {
  %buffers = load ptr, ptr %buffers.at
  %buffer.at = getelementptr ptr, ptr %buffers, i64 %number
  %buffer = load ptr, ptr %buffer.at
  %data.at = getelementptr %Buffer, ptr %buffer, i32 0, i32 3
  %data = load ptr, ptr %data.at
  ret ptr %data
}

; Where XLA has no threads to give, the caller does all the tasks.
define internal void @call_helpers(ptr %frame, ptr %job, i64 %threads) {
entry:
  %request = alloca %Schedule
  %disposal = alloca %Destroy
  %api.at = getelementptr %Frame, ptr %frame, i32 0, i32 2
  %api = load ptr, ptr %api.at
  %context.at = getelementptr %Frame, ptr %frame, i32 0, i32 3
  %context = load ptr, ptr %context.at
  %with.context = insertvalue %Schedule { i64 40, ptr null, ptr null, ptr @help, ptr null }, ptr %context, 2
  %with.job = insertvalue %Schedule %with.context, ptr %job, 4
  store %Schedule %with.job, ptr %request
  %users = getelementptr %Job, ptr %job, i32 0, i32 2
  br label %count
count:
  %called = phi i64 [1, %entry], [%one.more, %ask]
  %is.enough = icmp sge i64 %called, %threads
  br i1 %is.enough, label %end, label %ask
ask:
  atomicrmw add ptr %users, i64 1 acq_rel
  %schedule.at = getelementptr %Api, ptr %api, i32 0, i32 4, i32 11
  %schedule = load ptr, ptr %schedule.at
  %error = call ptr %schedule(ptr %request)
  %one.more = add i64 %called, 1
  %is.granted = icmp eq ptr %error, null
  br i1 %is.granted, label %count, label %refused
refused:
  atomicrmw sub ptr %users, i64 1 acq_rel
  %with.error = insertvalue %Destroy { i64 24, ptr null, ptr null }, ptr %error, 2
  store %Destroy %with.error, ptr %disposal
  %destroy.at = getelementptr %Api, ptr %api, i32 0, i32 4, i32 2
  %destroy = load ptr, ptr %destroy.at
  call void %destroy(ptr %disposal)
  br label %end
end:
  ret void
}

define internal void @help(ptr %job) {
  call void @work(ptr %job)
  call void @leave(ptr %job)
  ret void
}

define internal void @work(ptr %job) {
entry:
  %task.at = getelementptr %Job, ptr %job, i32 0, i32 4
  %task = load ptr, ptr %task.at
  %tasks.at = getelementptr %Job, ptr %job, i32 0, i32 5
  %tasks = load i64, ptr %tasks.at
  %ended = getelementptr %Job, ptr %job, i32 0, i32 1
  %arrays.at = getelementptr %Job, ptr %job, i32 0, i32 3
  %arrays = load [2 x ptr], ptr %arrays.at
  %inputs = extractvalue [2 x ptr] %arrays, 0
  %outputs = extractvalue [2 x ptr] %arrays, 1
  br label %claim
claim:
  %number = atomicrmw add ptr %job, i64 1 acq_rel
  %is.left = icmp slt i64 %number, %tasks
  br i1 %is.left, label %compute, label %end
compute:
  call void %task(i64 %number, ptr %inputs, ptr %outputs)
  atomicrmw add ptr %ended, i64 1 acq_rel
  br label %claim
end:
  ret void
}

; Every task has begun by now, so this waits for running threads only, and cannot deadlock.
define internal void @wait(ptr %job, i64 %tasks) {
entry:
  %ended.at = getelementptr %Job, ptr %job, i32 0, i32 1
  br label %look
look:
  %ended = load atomic i64, ptr %ended.at acquire, align 8
  %is.over = icmp eq i64 %ended, %tasks
  br i1 %is.over, label %end, label %pause
pause:
  call i32 @sched_yield()
  br label %look
end:
  ret void
}

define internal void @leave(ptr %job) {
entry:
  %users.at = getelementptr %Job, ptr %job, i32 0, i32 2
  %users = atomicrmw sub ptr %users.at, i64 1 acq_rel
  %was.last = icmp eq i64 %users, 1
  br i1 %was.last, label %dispose, label %end
dispose:
  call void @free(ptr %job)
  br label %end
end:
  ret void
}
