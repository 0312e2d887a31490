//! Pool handles and their calls.

use crate::abi::{Code, Out, Outcome, PoolOps, address, answer, call, fetch, given, invoke, require, status};
use crate::builtin::{self, Shortcut};
use crate::provider::{Provider, umfMemoryProviderDestroy};
use crate::{ctl, defaults, ipc, tracker};
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use umpool::concrete::lock_briefly;

const OWN_PROVIDER: u32 = 1;
const DISABLE_TRACKING: u32 = 2;

/// What `umf_memory_pool_handle_t` points to.
#[repr(C)]
pub struct Pool {
    shortcut: Shortcut,
    pub ops: PoolOps,
    pub state: usize,
    /// The copy that the pool allocates from.
    pub provider: Box<Provider>,
    /// The pool behind a built-in table whose allocation calls are unchanged.
    pub builtin: Option<&'static builtin::Pool>,
    /// Live blocks of any other pool.
    count: AtomicUsize,
    tag: AtomicUsize,
    flags: u32,
}

/// The handles of live pools, oldest first.
pub static ALL: Mutex<Vec<usize>> = Mutex::new(Vec::new());

impl Pool {
    /// # Safety
    /// The handle is that of a pool that outlives the result.
    pub unsafe fn at<'a>(handle: usize) -> Outcome<&'a Self> {
        // SAFETY: the caller's promise.
        given(unsafe { with_exposed_provenance::<Self>(handle).as_ref() })
    }

    pub fn live_blocks(&self) -> usize {
        self.builtin.map_or_else(|| self.count.load(Relaxed), |builtin| builtin.pool.stats().live_blocks)
    }

    fn count(&self, change: isize) {
        if self.builtin.is_none() {
            self.count.fetch_add(change as usize, Relaxed);
        }
    }
}

#[inline(never)]
fn allocate(pool: Option<&Pool>, take: impl FnOnce(&Pool) -> Option<usize>) -> usize {
    pool.and_then(|pool| take(pool).inspect(|&block| pool.count((block != 0).into()))).unwrap_or(0)
}

#[inline(never)]
fn free(pool: Option<&Pool>, block: usize) -> Code {
    status(|| given(pool).and_then(|pool| call!(pool.free(block)).map(|()| pool.count(-isize::from(block != 0)))))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umfPoolCreate(
    ops: *const PoolOps,
    provider: Option<&Provider>,
    params: usize,
    flags: u32,
    out: Out<usize>,
) -> Code {
    answer(out, || {
        require(flags <= OWN_PROVIDER | DISABLE_TRACKING)?;
        // SAFETY: the caller's promise.
        let (provider, ops) = (given(provider)?, unsafe { PoolOps::read(ops) }?);
        // The handle is needed first, as `initialize` may take chunks.
        let place = Box::<Pool>::new_uninit();
        let handle = address(place.as_ptr());
        let provider = Box::new(Provider { owner: (flags & DISABLE_TRACKING == 0).then_some(handle), ..*provider });
        // SAFETY: the caller's promise.
        let state = fetch(|out| unsafe { given(ops.initialize)?(Some(&provider), params, out) }.check());
        // As in UMF, a pool that fails here is not finalized: it has cleaned up by itself.
        let welcomed = state.and_then(|state| {
            // SAFETY: the state came from this table.
            let name = fetch(|out| unsafe { given(ops.name)?(state, out) }.check())?;
            // SAFETY: as above, and so did the name.
            unsafe { ctl::welcome(ops.ctl, state, (&defaults::OF_POOLS, name), true) }.and(Ok(state))
        });
        let state = welcomed.inspect_err(|_| tracker::remove_all(handle))?;
        // SAFETY: the state came from this table, and lives until the pool is destroyed.
        let builtin = unsafe { builtin::Pool::behind(&ops, state) };
        let (shortcut, (count, tag)) = (builtin.map(builtin::Pool::shortcut).unwrap_or_default(), Default::default());
        Box::leak(Box::write(place, Pool { shortcut, ops, state, provider, builtin, count, tag, flags }));
        lock_briefly(&ALL).push(handle);
        Ok(handle)
    })
}

/// Makes a scalable pool that owns a provider.
///
/// # Safety
/// That is a provider's handle, which the caller gives up.
pub unsafe fn scalable_on(provider: usize) -> Outcome<usize> {
    let (ops, provider) = (builtin::scalable_table(), with_exposed_provenance_mut::<Provider>(provider));
    // SAFETY: the caller's promise, and the table is ours.
    unsafe {
        fetch(|out| umfPoolCreate(ops, provider.as_ref(), 0, OWN_PROVIDER, out).check())
            .inspect_err(|_| _ = umfMemoryProviderDestroy(Some(Box::from_raw(provider))))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umfPoolDestroy(pool: Option<Box<Pool>>) -> Code {
    status(|| {
        let pool = given(pool)?;
        let handle = address(&*pool);
        lock_briefly(&ALL).retain(|&other| other != handle);
        ipc::close_all(handle);
        let finalized = call!(pool.finalize());
        tracker::remove_all(handle);
        // SAFETY: the provider was handed over to this pool.
        let owned = || unsafe { Box::from_raw(with_exposed_provenance_mut(pool.provider.handle)) };
        finalized.and(umfMemoryProviderDestroy((pool.flags & OWN_PROVIDER != 0).then(owned)).check())
    })
}

#[unsafe(no_mangle)]
extern "C" fn umfPoolMalloc(pool: Option<&Pool>, size: usize) -> usize {
    let slowly = || allocate(pool, move |pool| invoke!(pool.malloc(size)));
    pool.and_then(|pool| pool.shortcut.take(size, 0)).unwrap_or_else(slowly)
}

#[unsafe(no_mangle)]
extern "C" fn umfPoolAlignedMalloc(pool: Option<&Pool>, size: usize, align: usize) -> usize {
    let slowly = || allocate(pool, move |pool| invoke!(pool.aligned_malloc(size, align)));
    pool.filter(|_| align != 0).and_then(|pool| pool.shortcut.take(size, align)).unwrap_or_else(slowly)
}

#[unsafe(no_mangle)]
extern "C" fn umfPoolCalloc(pool: Option<&Pool>, count: usize, size: usize) -> usize {
    allocate(pool, |pool| invoke!(pool.calloc(count, size)))
}

#[unsafe(no_mangle)]
extern "C" fn umfPoolRealloc(pool: Option<&Pool>, block: usize, size: usize) -> usize {
    let Some(pool) = pool else { return 0 };
    let moved = invoke!(pool.realloc(block, size)).unwrap_or(0);
    pool.count(isize::from(moved != 0) - isize::from(block != 0 && (moved != 0 || size == 0)));
    moved
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umfPoolFree(pool: Option<&Pool>, block: usize) -> Code {
    // SAFETY: the caller's promise.
    if pool.is_some_and(|pool| unsafe { pool.shortcut.put(block) }) { Code::SUCCESS } else { free(pool, block) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umfFree(block: usize) -> Code {
    // SAFETY: a pool with a live block is alive, and the rest is the caller's promise.
    unsafe { umfPoolFree(tracker::find(block, |chunk| chunk.owner).and_then(|owner| Pool::at(owner)).ok(), block) }
}

#[unsafe(no_mangle)]
extern "C" fn umfPoolMallocUsableSize(pool: Option<&Pool>, block: usize, out: Out<usize>) -> Code {
    status(|| given(out.as_ref().and(pool)).and_then(|pool| call!(pool.usable_size(block, out))))
}

#[unsafe(no_mangle)]
extern "C" fn umfPoolGetLastAllocationError(pool: Option<&Pool>) -> Code {
    status(|| given(pool).and_then(|pool| call!(pool.last_error())))
}

#[unsafe(no_mangle)]
extern "C" fn umfPoolGetName(pool: Option<&Pool>, out: Out<usize>) -> Code {
    status(|| given(out.as_ref().and(pool)).and_then(|pool| call!(pool.name(out))))
}

#[unsafe(no_mangle)]
extern "C" fn umfPoolTrimMemory(pool: Option<&Pool>, keep: usize) -> Code {
    status(|| given(pool).and_then(|pool| call!(pool.trim(keep))))
}

#[unsafe(no_mangle)]
extern "C" fn umfPoolGetMemoryProvider(pool: Option<&Pool>, out: Out<usize>) -> Code {
    answer(out, || Ok(given(pool)?.provider.handle))
}

#[unsafe(no_mangle)]
extern "C" fn umfPoolSetTag(pool: Option<&Pool>, tag: usize, old: Out<usize>) -> Code {
    answer(old.or(Some(&mut 0)), || Ok(given(pool)?.tag.swap(tag, Relaxed)))
}

#[unsafe(no_mangle)]
extern "C" fn umfPoolGetTag(pool: Option<&Pool>, out: Out<usize>) -> Code {
    answer(out, || Ok(given(pool)?.tag.load(Relaxed)))
}
