//! IPC handles of pools. A handle is a `Header`, and then the provider's own handle.
//!
//! A built-in pool on a built-in provider exports the block alone, so that it is held while it is open.
//! Any other exports the provider's whole chunk.

use crate::abi::{Code, Out, Outcome, address, answer, array, call, fetch, given, pointer, require, status};
use crate::opened::{self, Mapping};
use crate::pool::Pool;
use crate::tracker::{self, Owner};
use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex};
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

/// Chunks stay open until their pool goes or the limit forces them out. Some drivers refuse to open one twice.
static CHUNKS: Mutex<Chunks> = Mutex::new(Chunks { open: BTreeMap::new(), clock: 0 });
static MOST_CHUNKS: LazyLock<Option<usize>> =
    LazyLock::new(|| std::env::var("UMF_MAX_OPENED_IPC_HANDLES").ok()?.parse().ok().filter(|&most| most > 0));

/// The opening pool, the exporter's process and chunk, and the provider's handle, since process numbers come round.
type Key = (Owner, u32, u64, Vec<u8>);

struct Chunks {
    /// With the time of each one's last use.
    open: BTreeMap<Key, (u64, Arc<Mapping>)>,
    clock: u64,
}

impl Chunks {
    fn open(&mut self, key: Key, map: impl FnOnce() -> Outcome<Arc<Mapping>>) -> Outcome<Arc<Mapping>> {
        if !self.open.contains_key(&key) && MOST_CHUNKS.is_some_and(|most| self.open.len() >= most) {
            let idle = self.open.values().filter(|(_, mapping)| Arc::strong_count(mapping) == 1);
            let oldest = idle.map(|(used, _)| *used).min();
            self.open.retain(|_, (used, _)| Some(*used) != oldest);
        }
        let mapping = self.open.get(&key).map_or_else(map, |(_, mapping)| Ok(mapping.clone()))?;
        self.clock += 1;
        self.open.insert(key, (self.clock, mapping.clone()));
        Ok(mapping)
    }
}

fn handle_size(pool: &Pool) -> Outcome<usize> {
    given(pool.provider.ipc_size()?.checked_add(size_of::<Header>()).filter(|&size| size <= isize::MAX as usize))
}

/// # Safety
/// The handle has `length` bytes, and at least a header.
unsafe fn checksum(handle: usize, length: usize) -> Outcome<u32> {
    // SAFETY: the caller's promise.
    Ok(crc32fast::hash(&unsafe { std::slice::from_raw_parts(pointer(handle)?.as_ptr(), length) }[4..]))
}

pub fn close_all(owner: Owner) {
    opened::close_all(owner);
    let mut closed = Vec::new();
    if let Ok(mut chunks) = lock_or_give_up(&CHUNKS) {
        closed.extend(chunks.open.iter().filter(|(key, _)| key.0 == owner).map(|(_, (_, mapping))| mapping.clone()));
        chunks.open.retain(|key, _| key.0 != owner);
    }
}

fn open(pool: &Pool, header: &Header, data: usize) -> Outcome<Arc<Mapping>> {
    let (owner, provider) = (address(pool), *pool.provider);
    let map = || Ok(Mapping::new(owner, provider, fetch(|out| call!(provider.ipc_open(data, out)))?, header.size));
    // A built-in provider opens a chunk again quickly, and must be asked if it is to refuse a stale handle.
    if header.chunk == 0 || crate::builtin::is_provider(&provider) {
        return map();
    }
    // SAFETY: the handle is as long as it says.
    let bytes = unsafe { array(pointer(data)?.as_ptr(), header.length - size_of::<Header>()) }?;
    lock_or_give_up(&CHUNKS)?.open((owner, header.process, header.chunk, bytes), map)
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
        Ok(opened::add(open(pool, &header, handle + size_of::<Header>())?) + header.offset)
    })
}

#[unsafe(no_mangle)]
extern "C" fn umfCloseIPCHandle(inside: usize) -> Code {
    status(|| opened::close(inside))
}
