//! `SvmBuffer`, and reuse on a queue.

use crate::opencl::Rig;
use crate::support::*;
use opencl3::command_queue::{CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, CommandQueue};
use opencl3::event::{CL_COMPLETE, Event, create_user_event, set_user_event_status};
use std::sync::Arc;
use std::time::{Duration, Instant};
use umpool::opencl3_0_12::{SvmBuffer, context, driver_context};
use umpool::{Config, ErrorKind, MemoryKind, Stream};

/// Holds a queue up until it is dropped.
struct Gate(Event);

impl Gate {
    fn on(rig: &Rig, queue: &CommandQueue) -> Self {
        let event = Event::new(create_user_event(rig.context.get()).unwrap());
        unsafe { queue.enqueue_barrier_with_wait_list(&[event.get()]) }.unwrap();
        Self(event)
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        set_user_event_status(self.0.get(), CL_COMPLETE).unwrap();
    }
}

fn queue(rig: &Rig) -> Arc<CommandQueue> {
    Arc::new(CommandQueue::create_default(&rig.context, 0).unwrap())
}

fn gets_done(queue: &CommandQueue, within_ms: u64) -> bool {
    let (marker, began) = (unsafe { queue.enqueue_marker_with_wait_list(&[]) }.unwrap(), Instant::now());
    queue.flush().unwrap();
    let is_done = || marker.command_execution_status().unwrap().0 == CL_COMPLETE;
    while !is_done() && began.elapsed() < Duration::from_millis(within_ms) {
        std::thread::yield_now();
    }
    is_done()
}

#[test]
#[ignore = "needs OpenCL"]
fn opencl_buffers_follow_their_queues() {
    let mut rig = Rig::new();
    let pool = context(&rig.context).unwrap().device_pool(0).unwrap();
    let [mut kept, mut dropped] = [(); 2].map(|()| SvmBuffer::from_slice(&pool, &[1u32; 1024]).unwrap());
    std::mem::forget(kept.map().unwrap());
    let gate = Event::new(opencl3::event::create_user_event(rig.context.get()).unwrap());
    for buffer in [&mut kept, &mut dropped] {
        rig.add(buffer.on(&rig.queue).unwrap(), 1024, 10, &[gate.get()]);
    }
    drop(dropped);
    rig.queue = Arc::new(CommandQueue::create_default(&rig.context, 0).unwrap());
    rig.add(kept.on(&rig.queue).unwrap(), 1024, 100, &[]);
    let pending = pool.stats().pending_bytes;
    opencl3::event::set_user_event_status(gate.get(), opencl3::event::CL_COMPLETE).unwrap();
    assert_eq!((pending, &kept.map().unwrap()[..]), (4096, &[111; 1024][..]));
    assert!(kept.on(&Rig::new().queue).is_err());
}

#[test]
#[ignore = "needs OpenCL"]
fn opencl_buffers_reuse_memory_on_their_queue_at_once() {
    let rig = Rig::new();
    for params in every_kind().flat_map(|params| [params.clone(), params.reuse_on_stream(true)]) {
        for is_varied in [false, true] {
            let pool = rig.pool(params.clone(), MemoryKind::Coarse);
            let (mut sums, mut rng) = (SvmBuffer::from_slice(&pool, &[0u32; 60]).unwrap(), fastrand::Rng::with_seed(1));
            let gate = Gate::on(&rig, &rig.queue);
            for round in 0..60 {
                let len = if is_varied { rng.usize(MIB / 4..=MIB) } else { MIB };
                let [mut a, mut b] = [(); 2].map(|()| SvmBuffer::<u32>::zeroed(&pool, len).unwrap());
                rig.add(a.on(&rig.queue).unwrap(), 1024, round as u32, &[]);
                b.copy_from(&rig.queue, &a).unwrap();
                sums.slice_mut(round..=round).unwrap().copy_from(&rig.queue, &b.slice(9..10).unwrap()).unwrap();
            }
            let held = pool.stats().peak_held_bytes;
            drop(gate);
            assert!(sums.map().unwrap().iter().copied().eq(0..60));
            assert!(held <= if is_varied { 40 } else { 32 } * MIB, "{pool:?} holds {held}, varied: {is_varied}");
        }
    }
}

#[test]
#[ignore = "needs OpenCL"]
fn opencl_buffers_for_the_host_get_no_memory_that_a_queue_is_using() {
    let rig = Rig::new();
    for params in every_kind().flat_map(|params| [params.clone(), params.reuse_on_stream(true)]) {
        let pool = rig.pool(params, MemoryKind::Coarse);
        let mut used = unsafe { SvmBuffer::<u32>::uninit(&pool, &rig.queue, 1024) }.unwrap();
        let gate = Gate::on(&rig, &rig.queue);
        rig.add(used.on(&rig.queue).unwrap(), 1024, 1, &[]);
        drop(used);
        let mut written = SvmBuffer::from_slice(&pool, &[5; 1024]).unwrap();
        let mut blank = SvmBuffer::<u32>::zeroed(&pool, 1024).unwrap();
        blank.map().unwrap();
        drop(gate);
        rig.queue.finish().unwrap();
        assert_eq!((&written.map().unwrap()[..], &blank.map().unwrap()[..]), (&[5; 1024][..], &[0; 1024][..]));
    }
}

#[test]
#[ignore = "needs OpenCL"]
fn opencl_raw_callers_get_that_reuse_by_config_in_their_own_context() {
    let rig = Rig::new();
    let (stream, own) = (Stream::from_raw(rig.queue.get()), driver_context(&rig.context).unwrap());
    for kind in ["jemalloc", "disjoint", "proxy", "stream"] {
        for reuses in [false, true] {
            let text = format!(
                "providers.svm.kind = 'opencl'\npools.main = {{ kind = '{kind}', reuse_on_stream = {reuses} }}"
            );
            let pool = Config::parse(&text).unwrap().with_context(&own).unwrap().open_pool("main").unwrap();
            assert_eq!(pool.provider().info().context, rig.context.get().addr());
            let gate = Gate::on(&rig, &rig.queue);
            for _ in 0..10 {
                for block in [(); 2].map(|()| unsafe { pool.alloc_async(4 * MIB, 0, stream) }.unwrap()) {
                    rig.add(block.as_ptr().cast(), 1024, 1, &[]);
                    unsafe { pool.free_async(block, stream) }.unwrap();
                }
            }
            let held = pool.stats().held_bytes;
            drop(gate);
            assert!(if reuses { held <= 16 * MIB } else { held >= 80 * MIB }, "{kind} holds {held}");
        }
    }
    assert_eq!(
        kind_of(Config::parse(Config::preset("host").unwrap()).unwrap().with_context(&own)),
        ErrorKind::InvalidInput
    );
}

#[test]
#[ignore = "needs OpenCL"]
fn opencl_reads_overlap_and_writes_wait_for_them() {
    let mut rig = Rig::new();
    let (pool, [slow, quick, writer]) =
        (context(&rig.context).unwrap().device_pool(0).unwrap(), [(); 3].map(|()| queue(&rig)));
    let [mut shared, mut early, mut late] = [(); 3].map(|()| SvmBuffer::from_slice(&pool, &[0u32; 1024]).unwrap());
    rig.queue = slow.clone();
    let gate = Gate::on(&rig, &slow);
    rig.add(shared.on(&slow).unwrap(), 1024, 7, &[]);
    early.copy_from(&quick, &shared).unwrap();
    assert!(!gets_done(&quick, 50));
    drop(gate);

    let gate = Gate::on(&rig, &slow);
    late.copy_from(&slow, &shared).unwrap();
    early.copy_from(&quick, &shared).unwrap();
    assert!(gets_done(&quick, 10_000));
    rig.queue = writer.clone();
    rig.add(shared.on(&writer).unwrap(), 1024, 1, &[]);
    assert!(!gets_done(&writer, 50));
    drop(gate);
    assert_eq!([&mut early, &mut late, &mut shared].map(|buffer| buffer.map().unwrap()[1023]), [7, 7, 8]);

    // A dropped buffer waits for its slowest reader, whichever queue wants its memory.
    let gate = Gate::on(&rig, &slow);
    early.copy_from(&quick, &shared).and_then(|()| late.copy_from(&slow, &shared)).unwrap();
    drop(shared);
    let mut next = SvmBuffer::<u32>::zeroed(&pool, 1024).unwrap();
    next.on(&quick).and_then(|_| next.map().map(drop)).unwrap();
    drop(gate);
    assert_eq!(late.map().unwrap()[..], [8; 1024]);
}

#[test]
#[ignore = "needs OpenCL"]
fn opencl_buffers_have_parts_and_change_their_size() {
    let mut rig = Rig::new();
    let pool = context(&rig.context).unwrap().device_pool(0).unwrap();
    for properties in [0, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE] {
        rig.queue = Arc::new(CommandQueue::create_default(&rig.context, properties).unwrap());
        let mut buffer = SvmBuffer::from_slice(&pool, &[1u32, 2, 3, 4]).unwrap();
        rig.add(buffer.slice_mut(1..).unwrap().slice_mut(1..2).unwrap().on(&rig.queue).unwrap(), 1, 10, &[]);
        for (len, values) in [(6, &[1, 2, 13, 4, 0, 0][..]), (1, &[1]), (0, &[]), (2, &[0, 0])] {
            buffer.resize(&rig.queue, len).unwrap();
            assert_eq!(&buffer.map().unwrap()[..], values);
        }
        buffer.write(1, &[9]).unwrap();
        assert_eq!(kind_of(buffer.resize(&rig.queue, usize::MAX / 2)), ErrorKind::OutOfMemory);
        assert_eq!(kind_of(buffer.slice(1..3)), ErrorKind::InvalidArgument);
        assert_eq!(kind_of(buffer.slice_mut(..=usize::MAX)), ErrorKind::InvalidArgument);
        assert_eq!(
            kind_of(buffer.copy_from(&rig.queue, &SvmBuffer::zeroed(&pool, 3).unwrap())),
            ErrorKind::InvalidArgument
        );
        assert_eq!((&buffer.map().unwrap()[..], pool.stats().live_blocks), (&[0, 9][..], 1));
    }
}
