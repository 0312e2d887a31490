//! IPC handles of pools. A handle is a `Header`, and then the provider's own handle.
//!
//! A built-in pool on a built-in provider exports the block alone, so that it is held while it is open.
//! Any other exports the provider's whole chunk.

use crate::abi::{Code, Out, Outcome, address, answer, call, fetch, given, pointer, require, status};
use crate::pool::Pool;
use crate::provider::Provider;
use crate::tracker::{self, Owner};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};
use umpool::concrete::lock_briefly;
use umpool_providers::fork::lock_or_give_up;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
struct Header {
    /// Of the rest of the handle.
    checksum: u32,
    process: u32,
    length: usize,
    /// The exporter's chunk, or 0 for a block.
    chunk: u64,
    size: usize,
    offset: usize,
}

/// One open by the provider, which is closed when this is dropped.
struct Mapping {
    owner: Owner,
    provider: Provider,
    start: usize,
    size: usize,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let provider = self.provider;
        let _ = call!(provider.ipc_close(self.start, self.size));
    }
}

/// By start, with one entry for each `umfOpenIPCHandle`.
static OPEN: Mutex<BTreeMap<usize, Vec<Arc<Mapping>>>> = Mutex::new(BTreeMap::new());
/// Open chunks, by the opening pool and the exporter's process and chunk. Some drivers refuse to open one twice.
static CHUNKS: Mutex<BTreeMap<(Owner, u32, u64), Weak<Mapping>>> = Mutex::new(BTreeMap::new());

fn handle_size(pool: &Pool) -> Outcome<usize> {
    Ok(size_of::<Header>() + pool.provider.ipc_size()?)
}

/// # Safety
/// The handle has `length` bytes, and at least a header.
unsafe fn checksum(handle: usize, length: usize) -> Outcome<u32> {
    // SAFETY: the caller's promise.
    Ok(crc32fast::hash(&unsafe { std::slice::from_raw_parts(pointer(handle)?.as_ptr(), length) }[4..]))
}

pub fn close_all(owner: Owner) {
    let mut closed = Vec::new();
    lock_briefly(&OPEN).retain(|_, opens| {
        closed.extend(opens.extract_if(.., |mapping| mapping.owner == owner));
        !opens.is_empty()
    });
}

fn open(pool: &Pool, header: &Header, data: usize) -> Outcome<Arc<Mapping>> {
    let (owner, provider) = (address(pool), *pool.provider);
    let map = || {
        let start = fetch(|out| call!(provider.ipc_open(data, out)))?;
        Ok(Arc::new(Mapping { owner, provider, start, size: header.size }))
    };
    if header.chunk == 0 {
        return map();
    }
    let (mut chunks, key) = (lock_or_give_up(&CHUNKS)?, (owner, header.process, header.chunk));
    chunks.get(&key).and_then(Weak::upgrade).map(Ok).unwrap_or_else(|| {
        chunks.retain(|_, mapping| mapping.strong_count() > 0);
        map().inspect(|mapping| _ = chunks.insert(key, Arc::downgrade(mapping)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn umfPoolGetIPCHandleSize(pool: Option<&Pool>, out: Out<usize>) -> Code {
    answer(out, || handle_size(given(pool)?))
}

#[unsafe(no_mangle)]
extern "C" fn umfPoolGetIPCHandler(pool: Option<&Pool>, out: Out<usize>) -> Code {
    answer(out, || Ok(address(given(pool)?)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umfGetIPCHandle(inside: usize, out: Out<usize>, length_out: Out<usize>) -> Code {
    answer(out, || {
        let (length_out, chunk) = (given(length_out)?, tracker::find(inside, Arc::clone)?);
        // SAFETY: a pool with a live block is alive.
        let pool = unsafe { Pool::at(chunk.owner) }?;
        let length = handle_size(pool)?;
        let (id, start, size, data) = match pool.builtin.and_then(|builtin| builtin.export(inside)).transpose()? {
            Some((block, data)) => (0, block.address, block.size, data.to_vec()),
            None => (chunk.id, chunk.start, chunk.size, chunk.export()?),
        };
        let header =
            Header { checksum: 0, process: std::process::id(), length, chunk: id, size, offset: inside - start };
        // SAFETY: the new memory has room for the header and the data, which is as long as the provider says.
        unsafe {
            let handle = pointer(address(libc::malloc(length))).or(Err(Code::OUT_OF_MEMORY))?.cast::<Header>();
            handle.write(header);
            data.as_ptr().cast::<u8>().copy_to(handle.add(1).as_ptr().cast(), length - size_of::<Header>());
            (*handle.as_ptr()).checksum = checksum(address(handle.as_ptr()), length)?;
            *length_out = length;
            Ok(address(handle.as_ptr()))
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umfPutIPCHandle(handle: *mut libc::c_void) -> Code {
    // SAFETY: it is null, or came from `umfGetIPCHandle`.
    unsafe { libc::free(handle) };
    Code::SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umfOpenIPCHandle(pool: Option<&Pool>, handle: usize, out: Out<usize>) -> Code {
    answer(out, || {
        // SAFETY: every handle has a header.
        let (pool, header) = (given(pool)?, unsafe { pointer(handle)?.cast::<Header>().read_unaligned() });
        require(header.length == handle_size(pool)? && header.offset < header.size)?;
        // SAFETY: it is as long as this pool's handles, and says so too.
        require(header.checksum == unsafe { checksum(handle, header.length) }?)?;
        let mapping = open(pool, &header, handle + size_of::<Header>())?;
        let start = mapping.start;
        lock_briefly(&OPEN).entry(start).or_default().push(mapping);
        Ok(start + header.offset)
    })
}

#[unsafe(no_mangle)]
extern "C" fn umfCloseIPCHandle(inside: usize) -> Code {
    status(|| {
        let mut open = lock_briefly(&OPEN);
        let (&start, opens) = given(open.range_mut(..=inside).next_back())?;
        let mapping = given(opens.pop_if(|mapping| inside - start < mapping.size))?;
        if opens.is_empty() {
            open.remove(&start);
        }
        drop((open, mapping));
        Ok(())
    })
}
