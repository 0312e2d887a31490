//! Blocks shared between processes, and what is known of a pointer.

use crate::errors::{required, status};
use crate::sets::{Handle, Out, Set, handle_of};
use api::{Error, IpcBlock, IpcHandle};
use std::collections::BTreeMap;
use std::ffi::{c_char, c_int};
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};

type Bytes = [u8; IpcHandle::LEN];

/// One entry for each open, by address.
fn open_blocks() -> MutexGuard<'static, BTreeMap<usize, Vec<IpcBlock>>> {
    static OPEN: Mutex<BTreeMap<usize, Vec<IpcBlock>>> = Mutex::new(BTreeMap::new());
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_ipc_export(
    handle: Option<&Handle>,
    ptr: Option<NonNull<u8>>,
    out: Out<'_, Bytes>,
) -> c_int {
    status(|| {
        // SAFETY: the header passes the conditions on.
        required(out)?.write(unsafe { IpcHandle::export(&required(handle)?.pool, required(ptr)?) }?.to_bytes());
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_ipc_open(bytes: Option<&Bytes>, out: Out<'_, NonNull<u8>>, size: Out<'_, usize>) -> c_int {
    status(|| {
        let (out, block) = (required(out)?, IpcHandle::from_bytes(required(bytes)?)?.open()?);
        if let Some(size) = size {
            size.write(block.size());
        }
        open_blocks().entry(out.write(block.as_ptr()).addr().get()).or_default().push(block);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_ipc_close(ptr: *mut u8) -> c_int {
    status(|| {
        let mut open = open_blocks();
        let block = open.get_mut(&ptr.addr()).and_then(Vec::pop);
        if open.get(&ptr.addr()).is_some_and(Vec::is_empty) {
            open.remove(&ptr.addr());
        }
        drop(open);
        block.map(drop).ok_or_else(|| Error::pointer(ptr.addr(), "is not an open block"))
    })
}

#[repr(C)]
pub struct Properties {
    base: usize,
    size: usize,
    pool: *const Handle,
    device: i64,
    provider: [c_char; 32],
    memory: [c_char; 32],
}

fn name(text: &str) -> [c_char; 32] {
    std::array::from_fn(|index| text.as_bytes().get(index).filter(|_| index < 31).map_or(0, |&byte| byte as c_char))
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_lookup(set: Option<&Set>, ptr: *const u8, out: Out<'_, Properties>) -> c_int {
    status(|| {
        let found = api::lookup(ptr.addr()).ok_or_else(|| Error::pointer(ptr.addr(), "is in no live block"))?;
        required(out)?.write(Properties {
            base: found.block.address,
            size: found.block.size,
            pool: handle_of(set, &found.pool),
            device: found.device.map_or(-1, i64::from),
            provider: name(found.pool.provider().info().kind),
            memory: name(found.memory.name()),
        });
        Ok(())
    })
}
