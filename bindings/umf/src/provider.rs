//! Provider handles and their calls.

use crate::abi::{Code, Out, Outcome, ProviderOps, address, answer, call, fetch, given, require, status, version};
use crate::tracker::{self, Owner};
use crate::{ctl, defaults};
use std::cell::Cell;

/// What `umf_memory_provider_handle_t` points to. A pool gets a copy of its own, which enters chunks in the tracker.
#[derive(Clone, Copy)]
pub struct Provider {
    pub ops: ProviderOps,
    pub state: usize,
    /// The handle that the user has.
    pub handle: usize,
    /// The pool that this copy tracks for.
    pub owner: Option<Owner>,
}

thread_local!(static LAST_FAILED: Cell<usize> = const { Cell::new(0) });

impl Provider {
    fn note<T>(&self, outcome: Outcome<T>) -> Outcome<T> {
        outcome.inspect_err(|_| LAST_FAILED.set(self.handle))
    }

    pub fn alloc(&self, size: usize, align: usize) -> Outcome<usize> {
        let start = self.note(fetch(|out| call!(self.alloc(size, align, out))))?;
        if self.owner.is_some() && start != 0 {
            tracker::admit(start, size).inspect_err(|_| _ = call!(self.free(start, size)))?;
        }
        self.track(start, size);
        Ok(start)
    }

    fn track(&self, start: usize, size: usize) {
        if let Some(owner) = self.owner.filter(|_| start != 0) {
            tracker::add(owner, *self, start, size);
        }
    }

    /// Takes a chunk out of the tracker, and gives its size if it was there.
    fn untrack(&self, start: usize) -> Option<usize> {
        tracker::remove(self.owner?, start)
    }

    /// The chunk leaves the tracker first, as another pool may get its addresses at once.
    pub fn free(&self, start: usize, size: usize) -> Outcome {
        let tracked = self.untrack(start);
        let freed = self.note(call!(self.free(start, size)));
        freed.inspect_err(|_| tracked.into_iter().for_each(|size| self.track(start, size)))
    }

    pub fn ipc_size(&self) -> Outcome<usize> {
        fetch(|out| call!(self.ipc_size(out)))
    }
}

fn with(provider: Option<&Provider>, work: impl FnOnce(&Provider) -> Outcome) -> Code {
    status(|| given(provider).and_then(|provider| provider.note(work(provider))))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umfMemoryProviderCreate(ops: *const ProviderOps, params: usize, out: Out<usize>) -> Code {
    answer(out, || {
        // SAFETY: the caller's promise.
        let ops = unsafe { ProviderOps::read(ops) }?;
        // SAFETY: the caller's promise.
        let state = fetch(|out| unsafe { given(ops.initialize)?(params, out) }.check())?;
        let provider = Provider { ops, state, handle: 0, owner: None };
        let welcome = |name| {
            // SAFETY: the state and the name came from this table.
            unsafe { ctl::welcome(ops.ctl, state, (&defaults::OF_PROVIDERS, name), ops.version > version(0)) }
        };
        fetch(|out| call!(provider.name(out))).and_then(welcome).inspect_err(|_| _ = call!(provider.finalize()))?;
        let provider = Box::leak(Box::new(provider));
        provider.handle = address(provider);
        Ok(provider.handle)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn umfMemoryProviderDestroy(provider: Option<Box<Provider>>) -> Code {
    status(|| provider.map_or(Ok(()), |provider| call!(provider.finalize())))
}

#[unsafe(no_mangle)]
extern "C" fn umfMemoryProviderAlloc(provider: Option<&Provider>, size: usize, align: usize, out: Out<usize>) -> Code {
    answer(out, || given(provider)?.alloc(size, align))
}

#[unsafe(no_mangle)]
extern "C" fn umfMemoryProviderFree(provider: Option<&Provider>, start: usize, size: usize) -> Code {
    status(|| given(provider)?.free(start, size))
}

#[unsafe(no_mangle)]
extern "C" fn umfMemoryProviderAllocationSplit(
    provider: Option<&Provider>,
    start: usize,
    total: usize,
    first: usize,
) -> Code {
    with(provider, |provider| {
        require(start != 0 && 0 < first && first < total)?;
        call!(provider.split(start, total, first))?;
        if provider.untrack(start).is_some() {
            provider.track(start, first);
            provider.track(start + first, total - first);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn umfMemoryProviderAllocationMerge(
    provider: Option<&Provider>,
    low: usize,
    high: usize,
    total: usize,
) -> Code {
    with(provider, |provider| {
        require(0 < low && low < high && high - low < total)?;
        call!(provider.merge(low, high, total))?;
        if provider.untrack(low).or(provider.untrack(high)).is_some() {
            provider.track(low, total);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn umfMemoryProviderGetLastNativeError(
    provider: Option<&Provider>,
    text: Out<usize>,
    code: Out<i32>,
) -> Code {
    let provider = given(provider.filter(|_| text.is_some() && code.is_some()));
    status(|| provider.and_then(|provider| call!(provider.last_error(text, code))))
}

#[unsafe(no_mangle)]
extern "C" fn umfGetLastFailedMemoryProvider(out: Out<usize>) -> Code {
    answer(out, || Ok(LAST_FAILED.get()))
}

#[unsafe(no_mangle)]
extern "C" fn umfMemoryProviderGetCacheLineSize(provider: Option<&Provider>, out: Out<usize>) -> Code {
    answer(out, || match given(provider)? {
        provider if provider.ops.cache_line_size.is_some() => fetch(|out| call!(provider.cache_line_size(out))),
        _ => Ok(64),
    })
}

/// Calls that go straight to the table, if their condition holds.
macro_rules! forward {
    ($($name:ident = $entry:ident($($argument:ident: $type:ty),*) if $valid:expr;)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(provider: Option<&Provider>, $($argument: $type),*) -> Code {
            with(provider, |provider| require($valid).and_then(|()| call!(provider.$entry($($argument),*))))
        }
    )+};
}

forward! {
    umfMemoryProviderGetRecommendedPageSize = recommended_page_size(size: usize, out: Out<usize>) if out.is_some();
    umfMemoryProviderGetMinPageSize = min_page_size(start: usize, out: Out<usize>) if out.is_some();
    umfMemoryProviderGetName = name(out: Out<usize>) if out.is_some();
    umfMemoryProviderPurgeLazy = purge_lazy(start: usize, size: usize) if start != 0;
    umfMemoryProviderPurgeForce = purge_force(start: usize, size: usize) if start != 0;
    umfMemoryProviderGetIPCHandleSize = ipc_size(out: Out<usize>) if out.is_some();
    umfMemoryProviderGetIPCHandle = ipc_get(start: usize, size: usize, data: usize) if start != 0 && data != 0;
    umfMemoryProviderPutIPCHandle = ipc_put(data: usize) if data != 0;
    umfMemoryProviderOpenIPCHandle = ipc_open(data: usize, out: Out<usize>) if data != 0 && out.is_some();
    umfMemoryProviderCloseIPCHandle = ipc_close(start: usize, size: usize) if start != 0;
}
