//! Which thread has which cache, and what happens to caches under pressure, at thread exit and at a fork.

use super::cache::{Batch, Cache, CacheBox, bins};
use super::slab::{Loose, MapReader};
use crate::meta::{Mapping, MetaVec};
use crate::params::Values;
use crate::sync::platform::{HOOKS, Hooks, heavy_fence, thread, thread_hash};
use crate::sync::{Inside, Lock};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{LazyLock, OnceLock};
use umpool_providers::Result;

const SLOT_BITS: u32 = 14;
/// A thread that finds none of this many slots free goes without a cache.
const PROBES: usize = 32;
/// Each cache may have this much room without drawing on `all_thread_caches`.
const OWN_ROOM: usize = 128 << 10;

/// Written under the lock of `caches`. A thread that reads its own number here wrote it itself.
struct Slot {
    thread: AtomicUsize,
    cache: AtomicPtr<Cache>,
}

struct Entry {
    cache: CacheBox,
    /// Whether a thread has it, and in which slot.
    is_used: bool,
    slot: usize,
    /// Its ticks when it was last looked at.
    seen_ticks: u32,
}

/// A hash table from threads to caches. Having one in each pool makes switching between pools free.
#[repr(C)]
pub(super) struct Threads {
    slots: Mapping,
    /// Locked before any arena.
    caches: Lock<MetaVec<Entry>>,
    cache_bytes: usize,
    /// What is left of `all_thread_caches`.
    spare_room: AtomicUsize,
    /// The length of `caches`.
    count: AtomicUsize,
    /// Runs on a thread that is losing its cache.
    pub on_leaving: OnceLock<fn()>,
}

impl Slot {
    #[inline(always)]
    fn cache_of(&self, thread: usize) -> Option<&Cache> {
        // SAFETY: a slot with a thread has a cache, and caches live as long as the table.
        (self.thread.load(Relaxed) == thread).then(|| unsafe { &*self.cache.load(Relaxed) })
    }
}

impl Threads {
    pub(super) fn new(values: &Values) -> Result<Self> {
        Ok(Self {
            slots: Mapping::new(size_of::<Slot>() << SLOT_BITS)?,
            caches: Lock::new(MetaVec::new()),
            cache_bytes: values.thread_cache,
            spare_room: values.all_thread_caches.into(),
            count: AtomicUsize::new(0),
            on_leaving: OnceLock::new(),
        })
    }

    #[inline(always)]
    fn slots(&self) -> &[Slot; 1 << SLOT_BITS] {
        // SAFETY: the mapping has that size, and zeros are a vacant slot.
        unsafe { self.slots.start().as_ref() }
    }

    /// Whether the budget has run so low that threads which are not running should give up their part.
    #[inline]
    pub(super) fn is_short_of_room(&self) -> bool {
        self.spare_room.load(Relaxed) < OWN_ROOM
    }

    /// Gives a stack more room, if the budget has it.
    #[inline]
    pub(super) fn widen(&self, cache: &Cache, inside: &Inside<'_>, class: usize) -> bool {
        cache.widen(inside, class, |before, after| match after.saturating_sub(before.max(OWN_ROOM)) {
            _ if after > self.cache_bytes => false,
            0 => true,
            drawn => self.spare_room.fetch_update(Relaxed, Relaxed, |spare| spare.checked_sub(drawn)).is_ok(),
        })
    }

    /// The most threads that have had caches at once. Only that many arenas can have memory.
    pub(super) fn most_at_once(&self) -> usize {
        self.count.load(Relaxed)
    }

    /// The calling thread's cache, if it is in its home slot.
    #[inline(always)]
    pub(super) fn at_home(&self) -> Option<&Cache> {
        self.slots()[thread_hash(SLOT_BITS)].cache_of(thread())
    }

    fn probes(&self) -> impl Iterator<Item = &Slot> {
        (0..PROBES).map(|step| &self.slots()[(thread_hash(SLOT_BITS) + step) % self.slots().len()])
    }

    #[inline]
    pub(super) fn mine(&self, arenas: usize, map: &MapReader) -> Option<&Cache> {
        self.probes().find_map(|slot| slot.cache_of(thread())).or_else(|| self.join(arenas, map))
    }

    /// Gives the thread the first idle cache. Caches are spread over the arenas in turn.
    #[cold]
    fn join(&self, arenas: usize, map: &MapReader) -> Option<&Cache> {
        let vacant = || self.probes().find(|slot| slot.thread.load(Relaxed) == 0);
        vacant()?;
        let mut caches = self.caches.lock();
        let (slot, index) = (vacant()?, caches.iter().position(|entry| !entry.is_used).unwrap_or(caches.len()));
        if index == caches.len() {
            // SAFETY: the pool has both the map and its caches, and uses neither once it is being dropped.
            let cache = CacheBox::new(self.cache_bytes, unsafe { map.finger() }).ok()?;
            caches.push(Entry { cache, is_used: false, slot: 0, seen_ticks: 0 }).ok()?;
            self.count.store(caches.len(), Relaxed);
        }
        caches[index].is_used = true;
        caches[index].slot = (std::ptr::from_ref(slot).addr() - self.slots().as_ptr().addr()) / size_of::<Slot>();
        caches[index].cache.assign(index % arenas);
        slot.cache.store(caches[index].cache.as_ptr().as_ptr(), Relaxed);
        slot.thread.store(thread(), Relaxed);
        slot.cache_of(thread())
    }

    fn vacate(slot: &Slot, caches: &mut [Entry]) {
        slot.thread.store(0, Relaxed);
        if let Some(entry) = caches.iter_mut().find(|entry| entry.cache.as_ptr().as_ptr() == slot.cache.load(Relaxed)) {
            entry.cache.gate.evict_owner();
            entry.is_used = false;
        }
    }

    pub(super) fn is_locked_by_caller(&self) -> bool {
        self.caches.is_mine()
    }

    /// The bytes and number of blocks in all caches.
    pub(super) fn cached(&self) -> (usize, usize) {
        self.caches.lock().iter().map(|entry| entry.cache.cached()).fold((0, 0), |a, b| (a.0 + b.0, a.1 + b.1))
    }
}

/// The pool behind the caches.
pub(super) trait Cached: Sync + 'static {
    fn threads(&self) -> &Threads;

    /// Takes blocks back from a cache.
    fn take_back(&self, blocks: &[Loose]);

    /// Whether some thread is in this arena now.
    fn is_busy(&self, arena: usize) -> bool;

    /// Turns the empty slabs of an arena into holes.
    fn shed(&self, arena: usize);

    fn is_forked(&self) -> bool;

    /// Lets idle memory decay, if the pool wants the process's thread to do so. Gives the milliseconds until it next does.
    fn tend(&self) -> Option<u64>;
}

/// Empties each stack for which `enter` gives a guard.
///
/// # Safety
/// While the guard lives, no other thread can touch the cache.
unsafe fn drain<G>(pool: &dyn Cached, cache: &Cache, enter: impl Fn() -> Option<G>) {
    for class in bins() {
        // The guard stays until the blocks have arrived, so that a trim waits for them.
        let (Some(_guard), mut batch) = (enter(), Batch::new()) else { continue };
        // SAFETY: the caller's promise.
        unsafe { cache.spill(class, usize::MAX, &mut batch) };
        pool.take_back(batch.blocks());
    }
}

/// Which caches to empty.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sweep {
    All,
    /// Those that have served no allocation since the last sweep.
    Idle,
    /// Of those, the ones that draw on the budget.
    IdleAndLarge,
}

/// Empties caches and takes their room, without the help of their owners.
pub(super) fn sweep(pool: &dyn Cached, which: Sweep) {
    let (mut caches, mut needs_fence) = (pool.threads().caches.lock(), false);
    for Entry { cache, seen_ticks, .. } in
        caches.iter_mut().filter(|entry| entry.cache.room() > if which == Sweep::IdleAndLarge { OWN_ROOM } else { 0 })
    {
        if std::mem::replace(seen_ticks, cache.ticks()) == *seen_ticks || which == Sweep::All {
            needs_fence |= cache.gate.close();
        }
    }
    needs_fence.then(heavy_fence);
    for Entry { cache, .. } in caches.iter().filter(|entry| entry.cache.gate.is_closed()) {
        // A thread in the gate or the arena may be waiting for a processor, and the budget would wait with it.
        (which == Sweep::All).then(|| cache.gate.wait_for_owner());
        if which == Sweep::All || cache.gate.is_owner_out() && !pool.is_busy(cache.arena()) {
            // SAFETY: the gate is closed, the owner has left, and visitors hold the lock that we hold.
            let room = unsafe {
                drain(pool, cache, || Some(()));
                cache.narrow()
            };
            pool.threads().spare_room.fetch_add(room.saturating_sub(OWN_ROOM), Relaxed);
        }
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

pub(super) fn each_pool(mut visit: impl FnMut(&dyn Cached)) {
    // SAFETY: a pool is not dropped before it has left the list, whose lock we hold.
    POOLS.lock().iter().for_each(|open| visit(unsafe { open.0.as_ref() }));
}

/// Returns the calling thread's cached blocks, and leaves their room to the next thread.
/// This calls no provider: a driver may be gone by now.
fn thread_exits() {
    each_pool(|pool| {
        if let Some((slot, cache)) = pool.threads().probes().find_map(|slot| Some((slot, slot.cache_of(thread())?))) {
            pool.threads().on_leaving.get().inspect(|forget| forget());
            // Sweeps of idle caches go on while this waits for an arena.
            // SAFETY: this thread is the owner, so the gate keeps visitors out.
            unsafe { drain(pool, cache, || cache.gate.enter()) };
            let mut caches = pool.threads().caches.lock();
            // SAFETY: visitors hold the lock that we hold. One of them may have kept us from a stack.
            unsafe { drain(pool, cache, || Some(())) };
            Threads::vacate(slot, &mut caches);
            drop(caches);
            pool.shed(cache.arena());
        }
    });
}

/// Takes their caches from the threads that the child lacks, and from all in pools that it cannot use.
fn process_forked() {
    each_pool(|pool| {
        let caches = &mut pool.threads().caches.lock();
        let is_stale = |owner| owner != thread() || pool.is_forked();
        for entry in caches.iter_mut().filter(|entry| entry.is_used) {
            let slot = &pool.threads().slots()[entry.slot];
            if is_stale(slot.thread.load(Relaxed)) {
                Threads::vacate(slot, std::slice::from_mut(entry));
            }
        }
    });
}
