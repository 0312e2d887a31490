//! Which thread has which cache, and what happens to caches under pressure, at thread exit and at a fork.

use super::cache::{Batch, Cache, CacheBox};
use super::classes::CLASSES;
use super::slab::Loose;
use crate::meta::MetaVec;
use crate::sync::Lock;
use crate::sync::platform::{HOOKS, Hooks, heavy_fence, thread, thread_hash};
use std::ptr::NonNull;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use umpool_providers::Result;

const SLOT_BITS: u32 = 10;
/// A thread that finds none of this many slots free goes without a cache.
const PROBES: usize = 32;

/// Written under the lock of `caches`. A thread that reads its own number here wrote it itself.
#[derive(Default)]
struct Slot {
    thread: AtomicUsize,
    cache: AtomicPtr<Cache>,
}

/// A hash table from threads to caches. Having one in each pool makes switching between pools free.
#[repr(C)]
pub(super) struct Threads {
    slots: [Slot; 1 << SLOT_BITS],
    /// Every cache, and whether a thread has it. Locked before any arena.
    caches: Lock<MetaVec<(CacheBox, bool)>>,
    cache_bytes: usize,
    /// The length of `caches`.
    count: AtomicUsize,
}

impl Slot {
    #[inline(always)]
    fn cache_of(&self, thread: usize) -> Option<&Cache> {
        // SAFETY: a slot with a thread has a cache, and caches live as long as the table.
        (self.thread.load(Relaxed) == thread).then(|| unsafe { &*self.cache.load(Relaxed) })
    }
}

impl Threads {
    pub(super) fn new(cache_bytes: usize) -> Self {
        Self {
            slots: std::array::from_fn(|_| Slot::default()),
            caches: Lock::new(MetaVec::new()),
            cache_bytes,
            count: AtomicUsize::new(0),
        }
    }

    /// The most threads that have had caches at once. Only that many arenas can have memory.
    pub(super) fn most_at_once(&self) -> usize {
        self.count.load(Relaxed)
    }

    /// The calling thread's cache, if it is in its home slot.
    #[inline(always)]
    pub(super) fn at_home(&self) -> Option<&Cache> {
        self.slots[thread_hash(SLOT_BITS)].cache_of(thread())
    }

    fn probes(&self) -> impl Iterator<Item = &Slot> {
        (0..PROBES).map(|step| &self.slots[(thread_hash(SLOT_BITS) + step) % self.slots.len()])
    }

    #[inline]
    pub(super) fn mine(&self, arenas: usize) -> Option<&Cache> {
        self.probes().find_map(|slot| slot.cache_of(thread())).or_else(|| self.join(arenas))
    }

    /// Gives the thread the first idle cache. Caches are spread over the arenas in turn.
    #[cold]
    fn join(&self, arenas: usize) -> Option<&Cache> {
        let vacant = || self.probes().find(|slot| slot.thread.load(Relaxed) == 0);
        vacant()?;
        let mut caches = self.caches.lock();
        let (slot, index) = (vacant()?, caches.iter().position(|(_, is_used)| !is_used).unwrap_or(caches.len()));
        if index == caches.len() {
            caches.push((CacheBox::new(self.cache_bytes).ok()?, false)).ok()?;
            self.count.store(caches.len(), Relaxed);
        }
        caches[index].1 = true;
        caches[index].0.arena.store(index % arenas, Relaxed);
        slot.cache.store(caches[index].0.as_ptr().as_ptr(), Relaxed);
        slot.thread.store(thread(), Relaxed);
        slot.cache_of(thread())
    }

    fn vacate(slot: &Slot, caches: &mut [(CacheBox, bool)]) {
        slot.thread.store(0, Relaxed);
        for (cache, is_used) in
            caches.iter_mut().filter(|(cache, _)| cache.as_ptr().as_ptr() == slot.cache.load(Relaxed))
        {
            cache.gate.evict_owner();
            *is_used = false;
        }
    }

    pub(super) fn is_locked_by_caller(&self) -> bool {
        self.caches.is_mine()
    }

    /// The bytes and number of blocks in all caches.
    pub(super) fn cached(&self) -> (usize, usize) {
        self.caches.lock().iter().map(|(cache, _)| cache.cached()).fold((0, 0), |a, b| (a.0 + b.0, a.1 + b.1))
    }
}

/// The pool behind the caches.
pub(super) trait Cached: Sync + 'static {
    fn threads(&self) -> &Threads;

    /// Takes blocks back from a cache.
    fn take_back(&self, blocks: &[Loose]);

    /// Turns the empty slabs of an arena into holes.
    fn shed(&self, arena: usize);

    fn is_forked(&self) -> bool;
}

/// # Safety
/// Neither the cache's owner nor another visitor can touch it meanwhile.
unsafe fn drain(pool: &dyn Cached, cache: &Cache) {
    for class in 0..CLASSES {
        let mut batch = Batch::new();
        // SAFETY: the caller's promise.
        unsafe { cache.spill(class, usize::MAX, &mut batch) };
        pool.take_back(batch.blocks());
    }
}

/// Empties every thread's cache, without the help of its owner.
pub(super) fn drain_caches(pool: &dyn Cached) {
    let caches = pool.threads().caches.lock();
    if caches.iter().filter(|(cache, _)| cache.gate.close()).count() > 0 {
        heavy_fence();
    }
    for (cache, _) in caches.iter() {
        cache.gate.wait_for_owner();
        // SAFETY: the gate is closed, the owner has left, and visitors hold the lock that we hold.
        unsafe { drain(pool, cache) };
        cache.gate.open();
    }
}

struct Open(NonNull<dyn Cached>);

// SAFETY: a pool is `Sync`.
unsafe impl Send for Open {}

/// Every `jemalloc` pool. Locked before any lock of a pool.
static POOLS: LazyLock<Lock<MetaVec<Open>>> = LazyLock::new(|| Lock::new(MetaVec::new()));

/// # Safety
/// The pool stays where it is until it calls `delist`.
pub(super) unsafe fn enlist(pool: &dyn Cached) -> Result<()> {
    let mut pools = POOLS.lock();
    // Under the lock, so that no fork finds this half done.
    HOOKS.get_or_init(|| Hooks { thread_exits, process_forked });
    pools.push(Open(pool.into()))
}

pub(super) fn delist(pool: &dyn Cached) {
    let mut pools = POOLS.lock();
    if let Some(index) = pools.iter().position(|open| std::ptr::addr_eq(open.0.as_ptr(), pool)) {
        pools.swap_remove(index);
    }
}

fn each_pool(visit: impl Fn(&dyn Cached, &mut [(CacheBox, bool)])) {
    for open in POOLS.lock().iter() {
        // SAFETY: a pool is not dropped before it has left the list, whose lock we hold.
        let pool = unsafe { open.0.as_ref() };
        visit(pool, &mut pool.threads().caches.lock());
    }
}

/// Returns the calling thread's cached blocks. This calls no provider: a driver may be gone by now.
fn thread_exits() {
    each_pool(|pool, caches| {
        if let Some((slot, cache)) = pool.threads().probes().find_map(|slot| Some((slot, slot.cache_of(thread())?))) {
            // SAFETY: this thread is the owner, and visitors hold the lock that we hold.
            unsafe { drain(pool, cache) };
            pool.shed(cache.arena.load(Relaxed));
            Threads::vacate(slot, caches);
        }
    });
}

/// Takes their caches from the threads that the child lacks, and from all in pools that it cannot use.
fn process_forked() {
    each_pool(|pool, caches| {
        let is_stale = |owner| owner != 0 && (owner != thread() || pool.is_forked());
        pool.threads()
            .slots
            .iter()
            .filter(|slot| is_stale(slot.thread.load(Relaxed)))
            .for_each(|slot| Threads::vacate(slot, caches));
    });
}
