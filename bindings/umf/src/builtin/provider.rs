//! The tables of the OS, file, fixed and CUDA providers.

use super::parts::{Part, Parts, Whole};
use super::provider_params::{Kind, Params, READ_WRITE};
use super::{Placement, behind};
use crate::abi::{
    Arguments, Code, Out, Outcome, ProviderOps, address, answer, fetch, given, pointer, require, status, version,
};
use crate::ctl::{EXEC, Query};
use crate::properties::{CONTEXT, DEVICE, POINTER_TYPE, store};
use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::ffi::{CString, c_char, c_int};
use std::path::Path;
use std::ptr::with_exposed_provenance;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use umpool::concrete::lock_briefly;
use umpool::{Block, Error, ErrorKind, IpcBlock, IpcHandle, Pool, PoolKind, PoolParams, ProviderKind, ProviderParams};
use umpool_providers::{lock, sys};

/// A provider's IPC handle: one of ours, and an offset into its block.
pub type Exported = [u64; IpcHandle::LEN / 8 + 1];

pub struct Provider {
    kind: Kind,
    params: Params,
    /// A proxy pool, which adds alignment, lookup and export to the real provider.
    pub wholes: Arc<dyn Pool>,
    parts: Mutex<Parts>,
    opened: Mutex<HashMap<usize, Vec<IpcBlock>>>,
    /// The handles that a file provider has given, and not had back.
    of_file: Mutex<HashSet<Exported>>,
    /// The pages of all allocations so far, which say whose turn it is when nodes are interleaved.
    pages_dealt: AtomicUsize,
}

#[derive(Clone, Copy)]
enum Failure {
    Alloc,
    Bind,
    Free,
    PurgeLazy,
    PurgeForce,
}

thread_local!(static NATIVE_ERROR: RefCell<(CString, i32)> = RefCell::default());

/// Exports the block that holds an address, with an offset from `start`, or else from the block's own start.
pub fn export(pool: &Arc<dyn Pool>, inside: usize, start: Option<usize>) -> Outcome<(Block, Exported)> {
    let block = given(pool.block_at(inside))?;
    // SAFETY: the caller of the C function owns the block.
    let handle = unsafe { IpcHandle::export(pool, pointer(block.address)?) }?.to_bytes();
    let (words, offset) = (handle.as_chunks().0, start.map_or(0, |start| start - block.address) as u64);
    Ok((block, std::array::from_fn(|index| words.get(index).copied().map_or(offset, u64::from_ne_bytes))))
}

impl Provider {
    /// The provider behind a built-in table whose `alloc`, `free` and IPC calls are unchanged.
    pub fn behind(provider: &crate::provider::Provider) -> Option<Arc<Self>> {
        fn entries<S>(ops: &ProviderOps<S>) -> Option<[usize; 5]> {
            Some([ops.initialize? as usize, ops.alloc? as _, ops.free? as _, ops.ipc_size? as _, ops.ipc_open? as _])
        }
        TABLES.iter().any(|table| entries(table) == entries(&provider.ops)).then(|| {
            let own = with_exposed_provenance(provider.state);
            // SAFETY: `initialize` made the state from an `Arc`, and the provider is alive.
            unsafe {
                Arc::increment_strong_count(own);
                Arc::from_raw(own)
            }
        })
    }

    /// Keeps the error for `last_error`, under UMF's number and words for it.
    fn fail(&self, error: Error, failure: Failure) -> Code {
        let (words, [os, file, fixed]) = match failure {
            Failure::Alloc => ("memory allocation failed", [1001, 3001, 4000]),
            Failure::Bind => ("binding memory to NUMA node failed", [1003, 3000, 4000]),
            Failure::Free => ("memory deallocation failed", [1004, 3002, 4000]),
            Failure::PurgeLazy => ("lazy purging failed", [1005, 3000, 4000]),
            Failure::PurgeForce => ("force purging failed", [1006, 3003, 4001]),
        };
        let native = [os, file, fixed, error.native_code().unwrap_or(0)][self.kind as usize];
        log::error!("{words}: {error}");
        let text = CString::new(format!("{words}: {error}")).unwrap_or_default();
        let _ = NATIVE_ERROR.try_with(|last| last.replace((text, native)));
        match (self.kind, failure) {
            (Kind::Os, _) | (Kind::File | Kind::Fixed, Failure::PurgeForce) => Code::PROVIDER_SPECIFIC,
            _ => error.into(),
        }
    }

    fn check_own(&self, start: usize, failure: Failure) -> Outcome {
        let is_foreign = lock(&self.parts).is_foreign(start);
        let error = || Error::new(ErrorKind::InvalidPointer, format!("{start:#x} is not from this provider"));
        if is_foreign { Err(self.fail(error(), failure)) } else { Ok(()) }
    }

    fn purge(&self, start: usize, size: usize, failure: Failure) -> Outcome {
        self.check_own(start, failure)?;
        require(lock(&self.parts).covers(start, size))?;
        // SAFETY: the range is live, and its owner gives up the contents. UMF takes any fixed region to be pages.
        let purged = unsafe {
            match self.kind {
                Kind::Fixed => sys::purge(pointer(start)?, size / self.page_size() * self.page_size(), false),
                _ => self.wholes.provider().purge(pointer(start)?, size),
            }
        };
        purged.map_err(|error| self.fail(error, failure))
    }

    fn page_size(&self) -> usize {
        if self.kind == Kind::Cuda { 2 << 20 } else { sys::page_size() }
    }

    fn check_sharing(&self) -> Outcome {
        match self.kind {
            Kind::Fixed => Err(Code::UNSUPPORTED),
            Kind::Os | Kind::File => require(self.params.is_shared()),
            Kind::Cuda => Ok(()),
        }
    }
}

unsafe extern "C" fn initialize<const KIND: usize>(params: usize, out: Out<usize>) -> Code {
    answer(out, || {
        // SAFETY: the caller's promise.
        let (kind, mut params) = (KINDS[KIND], given(unsafe { behind::<Params>(params) })?.clone());
        // The program may change its folder later.
        params.path = std::path::absolute(&params.path).map_or(params.path, |path| path.display().to_string());
        // SAFETY: UMF's callers keep the memory or context as long as the provider.
        let built = unsafe { params.translate(kind) }?.build().or_else(|error| {
            // Two providers in one file would give out the same bytes, so the second gets a nameless one beside it.
            let is_taken = kind == Kind::File && error.kind() == ErrorKind::Unavailable;
            let folder = Path::new(&params.path).with_file_name(".").display().to_string();
            if is_taken { ProviderParams::new(ProviderKind::File).path(folder).build() } else { Err(error) }
        });
        let real = built.map_err(|error| if kind == Kind::File { Code::INVALID } else { error.into() })?;
        let (wholes, (parts, opened, of_file, pages_dealt)) =
            (PoolParams::new(PoolKind::Proxy).build(real)?, Default::default());
        Ok(address(Arc::into_raw(Arc::new(Provider { kind, params, wholes, parts, opened, of_file, pages_dealt }))))
    })
}

/// Makes an OS provider, and gives its handle.
pub fn os_provider(placement: Placement) -> Outcome<usize> {
    let mut params = Params::new();
    params.placement = placement;
    let table = std::ptr::from_ref(&TABLES[Kind::Os as usize]).cast();
    // SAFETY: the table is ours, and these are its parameters.
    fetch(|out| unsafe { crate::provider::umfMemoryProviderCreate(table, address(&params), out) }.check())
}

unsafe extern "C" fn finalize(own: usize) -> Code {
    // SAFETY: this is the reference that `initialize` made.
    unsafe { Arc::<Provider>::decrement_strong_count(with_exposed_provenance(own)) };
    Code::SUCCESS
}

unsafe extern "C" fn name<const KIND: usize>(own: usize, out: Out<usize>) -> Code {
    // SAFETY: the caller's promise. Null asks for the default name.
    let chosen = unsafe { behind::<Provider>(own) }.and_then(|own| own.params.name.as_deref());
    answer(out, || Ok(address(chosen.unwrap_or(KINDS[KIND].name()).as_ptr())))
}

extern "C" fn alloc(own: &Provider, size: usize, align: usize, out: Out<usize>) -> Code {
    answer(out, || {
        let (page, fail) = (own.page_size(), |error| own.fail(error, Failure::Alloc));
        // The OS provider takes any number of pages as an alignment.
        let padding = match own.kind {
            _ if align == 0 || align.is_power_of_two() => 0,
            Kind::Os => require(align.is_multiple_of(page)).and(Ok(align - page.min(align)))?,
            _ => return Err(Code::ALIGNMENT),
        };
        require(own.kind != Kind::File || size.checked_add(align.max(page)).is_some())?;
        if size == 0 {
            return Err(fail(Error::new(ErrorKind::OutOfMemory, "a provider cannot give 0 bytes")));
        }
        // UMF starts each part of a fixed region on a page, so that it can be purged.
        let least = if own.kind == Kind::Fixed { page } else { 0 };
        let block = own.wholes.alloc(size.saturating_add(padding), if padding > 0 { page } else { align.max(least) });
        let whole = Arc::new(Whole(own.wholes.clone(), address(block.map_err(fail)?.as_ptr())));
        let (start, pages) = (whole.1.next_multiple_of(align.max(1)), size.div_ceil(page));
        let placed = own.params.placement.apply(pointer(start)?, own.pages_dealt.fetch_add(pages, Relaxed), pages);
        placed.map_err(|error| own.fail(error, Failure::Bind))?;
        if own.params.protection != READ_WRITE {
            // SAFETY: these are whole pages of a mapping that nobody has seen.
            unsafe { sys::protect(pointer(start)?, size, own.params.protection as c_int >> 1) }.map_err(fail)?;
        }
        lock(&own.parts).insert(start, Part { size, wholes: vec![whole] });
        Ok(start)
    })
}

extern "C" fn free(own: &Provider, start: usize, size: usize) -> Code {
    status(|| {
        if start != 0 {
            let part = lock(&own.parts).remove(start, size);
            let part = part.map_err(|code| own.check_own(start, Failure::Free).err().unwrap_or(code))?;
            if part.wholes.iter().any(|whole| Arc::strong_count(whole) > 1) {
                // SAFETY: the caller has finished with the part, which is still mapped. Only the memory is at stake.
                let _ = unsafe { own.wholes.provider().purge(pointer(start)?, part.size) };
            }
        }
        Ok(())
    })
}

extern "C" fn last_error(_: &Provider, text: Out<usize>, code: Out<i32>) -> Code {
    status(|| {
        let last = NATIVE_ERROR.try_with(|last| (address(last.borrow().0.as_ptr()), last.borrow().1));
        (*given(text)?, *given(code)?) = last.unwrap_or((address(c"".as_ptr()), 0));
        Ok(())
    })
}

extern "C" fn page_size(own: &Provider, _: usize, out: Out<usize>) -> Code {
    answer(out, || Ok(own.page_size()))
}

extern "C" fn cache_line_size(own: &Provider, out: Out<usize>) -> Code {
    answer(out, || Ok(if own.kind == Kind::Cuda { 128 } else { 64 }))
}

extern "C" fn purge_lazy(own: &Provider, start: usize, size: usize) -> Code {
    if own.kind == Kind::Os { status(|| own.purge(start, size, Failure::PurgeLazy)) } else { Code::UNSUPPORTED }
}

extern "C" fn purge_force(own: &Provider, start: usize, size: usize) -> Code {
    status(|| own.purge(start, size, Failure::PurgeForce))
}

extern "C" fn merge(own: &Provider, low: usize, high: usize, total: usize) -> Code {
    if own.kind == Kind::Cuda { Code::UNSUPPORTED } else { status(|| lock(&own.parts).merge(low, high, total)) }
}

extern "C" fn split(own: &Provider, start: usize, total: usize, first: usize) -> Code {
    if own.kind == Kind::Cuda { Code::UNSUPPORTED } else { status(|| lock(&own.parts).split(start, total, first)) }
}

extern "C" fn ipc_size(own: &Provider, out: Out<usize>) -> Code {
    answer(out, || own.check_sharing().map(|()| size_of::<Exported>()))
}

unsafe extern "C" fn ipc_get(own: &Provider, start: usize, size: usize, data: usize) -> Code {
    status(|| {
        own.check_sharing()?;
        let (whole, exported) = export(&own.wholes, start, Some(start))?;
        require(size <= whole.address + whole.size - start)?;
        if own.kind == Kind::File {
            lock_briefly(&own.of_file).insert(exported);
        }
        // SAFETY: the caller gives room for a handle.
        unsafe { store(data, exported) }
    })
}

unsafe extern "C" fn ipc_put(own: &Provider, data: usize) -> Code {
    status(|| {
        own.check_sharing()?;
        // SAFETY: the caller gives a whole handle.
        lock_briefly(&own.of_file).remove(&unsafe { pointer(data)?.cast::<Exported>().read_unaligned() });
        Ok(())
    })
}

unsafe extern "C" fn ipc_open(own: &Provider, data: usize, out: Out<usize>) -> Code {
    answer(out, || {
        own.check_sharing()?;
        // SAFETY: the caller gives a whole handle.
        let exported @ [handle @ .., offset] = unsafe { pointer(data)?.cast::<Exported>().read_unaligned() };
        // UMF opens a handle through the exporter's path. We know that path only for our own.
        require(!lock_briefly(&own.of_file).contains(&exported) || Path::new(&own.params.path).exists())?;
        let block = IpcHandle::from_bytes(handle.map(u64::to_ne_bytes).as_flattened())?.open()?;
        require(offset < block.size() as u64)?;
        let start = address(block.as_ptr().as_ptr()) + offset as usize;
        lock_briefly(&own.opened).entry(start).or_default().push(block);
        Ok(start)
    })
}

extern "C" fn ipc_close(own: &Provider, start: usize, _size: usize) -> Code {
    let mut opened = lock_briefly(&own.opened);
    let block = opened.get_mut(&start).and_then(Vec::pop);
    if opened.get(&start).is_some_and(Vec::is_empty) {
        opened.remove(&start);
    }
    drop(opened);
    status(|| given(block).map(drop))
}

unsafe extern "C" fn ctl(
    own: &Provider,
    _source: c_int,
    path: *const c_char,
    value: usize,
    size: usize,
    kind: c_int,
    arguments: Arguments,
) -> Code {
    status(|| {
        // SAFETY: the caller's promise.
        let (mut query, mut parts) = (unsafe { Query::new(kind, path, value, size, arguments) }?, lock(&own.parts));
        match query.leaf().as_str() {
            "post_initialize" => require(query.kind == EXEC),
            "stats.allocated_memory" => query.give(parts.bytes),
            "stats.peak_memory" => query.give(parts.peak_bytes),
            "stats.peak_memory.reset" => require(query.kind == EXEC).map(|()| parts.peak_bytes = parts.bytes),
            "params.ipc_enabled" if own.kind == Kind::Os => query.give(c_int::from(own.params.is_shared())),
            _ => Err(Code::NO_PATH),
        }
    })
}

unsafe extern "C" fn property(own: &Provider, _start: usize, id: c_int, out: usize) -> Code {
    // SAFETY: the caller gives as much room as `property_size` says.
    status(|| unsafe {
        match (own.kind, id) {
            (Kind::Cuda, POINTER_TYPE) => store(out, own.params.memory_type),
            (Kind::Cuda, CONTEXT) => store(out, own.wholes.provider().info().context),
            (Kind::Cuda, DEVICE) => store(out, own.params.device),
            _ => Err(Code::UNSUPPORTED),
        }
    })
}

extern "C" fn property_size(own: &Provider, id: c_int, out: Out<usize>) -> Code {
    answer(out, || match (own.kind, id) {
        (Kind::Cuda, POINTER_TYPE | DEVICE) => Ok(4),
        (Kind::Cuda, CONTEXT) => Ok(8),
        _ => Err(Code::UNSUPPORTED),
    })
}

type Table = ProviderOps<&'static Provider>;

const fn table<const KIND: usize>() -> Table {
    ProviderOps {
        version: version(2),
        initialize: Some(initialize::<KIND>),
        finalize: Some(finalize),
        alloc: Some(alloc),
        free: Some(free),
        last_error: Some(last_error),
        recommended_page_size: Some(page_size),
        min_page_size: Some(page_size),
        name: Some(name::<KIND>),
        purge_lazy: Some(purge_lazy),
        purge_force: Some(purge_force),
        merge: Some(merge),
        split: Some(split),
        ipc_size: Some(ipc_size),
        ipc_get: Some(ipc_get),
        ipc_put: Some(ipc_put),
        ipc_open: Some(ipc_open),
        ipc_close: Some(ipc_close),
        ctl: Some(ctl),
        property: Some(property),
        property_size: Some(property_size),
        cache_line_size: Some(cache_line_size),
    }
}

const KINDS: [Kind; 4] = [Kind::Os, Kind::File, Kind::Fixed, Kind::Cuda];
static TABLES: [Table; 4] = [table::<0>(), table::<1>(), table::<2>(), table::<3>()];

super::tables!(
    umfOsMemoryProviderOps = Os,
    umfFileMemoryProviderOps = File,
    umfFixedMemoryProviderOps = Fixed,
    umfCUDAMemoryProviderOps = Cuda
);
