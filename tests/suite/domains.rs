//! Threads that use the stream pool at once, on `sim`. One is held inside the driver, so that they meet for certain.

use crate::support::*;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use umpool::sim::Sim;
use umpool::{Limit, Pool, PoolParams, Provider, ProviderKind, Scope, Stream};

struct Meeting {
    pool: Arc<dyn Pool>,
    device: Arc<dyn Provider>,
    /// Whether the next caller stops in the chosen call, and the barrier at which it then waits twice.
    stop: Arc<(AtomicBool, Barrier)>,
}

impl Meeting {
    fn new(params: PoolParams, call: &'static str) -> Self {
        let (device, stop) = (provider(ProviderKind::Sim), Arc::new((AtomicBool::new(false), Barrier::new(2))));
        let shared = stop.clone();
        let hook = move |name: &str, _| {
            if name == call && shared.0.swap(false, SeqCst) {
                (0..2).for_each(|_| _ = shared.1.wait());
            }
        };
        let pool = params.build(wrapped::hooked(device.clone(), hook)).unwrap();
        (1..=2).for_each(|stream| unsafe { pool.attach(sim_stream(stream), None) }.unwrap());
        Self { pool, device, stop }
    }

    fn sim(&self) -> &Sim {
        Sim::of(&*self.device).unwrap()
    }

    fn temporary(&self, size: usize, stream: Stream) -> usize {
        let block = unsafe { self.pool.alloc_async(size, 0, stream) }.unwrap();
        self.sim().reuse(block, size, Some(stream));
        self.sim().launch(stream, block, size);
        unsafe { self.pool.free_async(block, stream) }.map(|()| block.addr().get()).unwrap()
    }

    /// Runs `meanwhile` while `slow` is inside the driver on another thread. It would hang if it waited for that.
    fn during(&self, slow: impl FnOnce() + Send, meanwhile: impl FnOnce()) {
        self.stop.0.store(true, SeqCst);
        std::thread::scope(|scope| {
            scope.spawn(slow);
            self.stop.1.wait();
            meanwhile();
            self.stop.1.wait();
        });
    }

    /// Sends stream 1 to a domain of its own, and leaves `size` bytes cached in the first.
    fn part(&self, size: usize) {
        self.temporary(100, sim_stream(2));
        self.during(
            || _ = self.temporary(size, sim_stream(1)),
            || (0..100).for_each(|_| _ = self.temporary(100, sim_stream(2))),
        );
        assert_eq!(figure(&self.pool, "domains"), 2);
    }
}

#[test]
fn cached_calls_do_not_wait_for_another_threads_driver_call() {
    for (call, stream) in ["create", "map", "unmap", "destroy"].into_iter().flat_map(|call| [(call, 1), (call, 2)]) {
        let meeting = Meeting::new(stream_pool(), call);
        let (pool, [own, other]) = (&meeting.pool, [2, stream].map(sim_stream));
        // Live neighbours keep these holes and this slab through a trim.
        let sizes = [100, 64 * KIB, 1100 * KIB];
        let holes = sizes.map(|size| [(); 3].map(|()| unsafe { pool.alloc_async(size, 0, own) }.unwrap())[1]);
        let slow = || {
            meeting.temporary(8 * GIB, other);
            pool.trim(0).unwrap();
        };
        meeting.during(slow, || {
            holes.into_iter().for_each(|block| unsafe { pool.free_async(block, own) }.unwrap());
            sizes.into_iter().cycle().take(300).for_each(|size| _ = meeting.temporary(size, own));
            assert!(pool.stats().live_blocks >= 6);
        });
        assert_eq!(meeting.sim().violations(), [""; 0]);
    }
}

#[test]
fn a_stream_that_has_left_a_domain_gets_its_pages_once_their_work_is_done() {
    for is_done in [false, true] {
        let meeting = Meeting::new(stream_pool(), "create");
        meeting.part(400 * MIB);
        is_done.then(|| meeting.sim().finish_all());
        let held = meeting.pool.stats().held_bytes;
        meeting.temporary(200 * MIB, sim_stream(1));
        assert_eq!((meeting.pool.stats().held_bytes == held, meeting.sim().usage().waits), (is_done, 0));
        meeting.pool.trim(0).unwrap();
        assert_eq!((meeting.pool.stats().held_bytes, meeting.sim().violations()), (0, vec![]));
    }
}

#[test]
fn a_view_is_cut_when_another_domain_releases_its_pages() {
    let meeting = Meeting::new(stream_pool().page_size(2 * MIB), "create");
    let (pool, stream) = (&meeting.pool, sim_stream(1));
    let teeth = comb(pool, 4, 32 * MIB, stream);
    let view = meeting.temporary(128 * MIB, stream);
    teeth.into_iter().for_each(|tooth| unsafe { pool.free_async(tooth, stream) }.unwrap());
    meeting.part(300 * MIB);
    meeting.sim().finish_all();
    meeting.temporary(280 * MIB, stream);
    assert!(meeting.sim().physical(at(view), 1).is_some());
    pool.trim(0).unwrap();
    assert_eq!((pool.stats().held_bytes, figure(pool, "views"), meeting.sim().violations()), (0, 0, vec![]));
}

#[test]
fn domains_share_a_limit_their_statistics_and_captures() {
    let meeting = Meeting::new(stream_pool().limit(Limit::Bytes(GIB)), "create");
    let (pool, [a, b]) = (&meeting.pool, [1, 2].map(sim_stream));
    meeting.part(300 * MIB);
    let blocks = [a, b].map(|stream| unsafe { pool.alloc_async(300 * MIB, 0, stream) }.unwrap());
    assert_eq!((pool.stats().live_bytes, pool.live_blocks().len()), (600 * MIB, 2));
    assert_eq!(pool.block_at(blocks[0].addr().get() + MIB).unwrap().address, blocks[0].addr().get());
    // Each is freed on the other's stream, and so in another domain than that stream's own.
    blocks.into_iter().zip([b, a]).for_each(|(block, stream)| unsafe { pool.free_async(block, stream) }.unwrap());
    assert_eq!(figure(pool, "peak_live_bytes"), 600 * MIB);

    unsafe { pool.begin_capture(a, &Scope::new()) }.map(|()| meeting.sim().begin_capture(&[a])).unwrap();
    unsafe { pool.free_async(pool.alloc_async(MIB, 0, a).unwrap(), a) }.unwrap();
    assert!(figure(pool, "scope_free_bytes") >= MIB);
    pool.end_capture(a).map(|()| drop(meeting.sim().end_capture(a))).unwrap();

    meeting.temporary(1000 * MIB, a);
    assert_eq!(meeting.sim().violations(), [""; 0]);
}
