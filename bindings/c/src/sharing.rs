//! Blocks shared between processes.

use crate::errors::{required, status};
use crate::sets::{Handle, Out, status_in};
use api::{Error, IpcBlock, IpcHandle};
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ops::DerefMut;
use std::ptr::NonNull;
use std::sync::Mutex;

type Bytes = [u8; IpcHandle::LEN];

/// One entry for each open, by address.
fn open_blocks() -> impl DerefMut<Target = BTreeMap<usize, Vec<IpcBlock>>> {
    static OPEN: Mutex<BTreeMap<usize, Vec<IpcBlock>>> = Mutex::new(BTreeMap::new());
    api::concrete::lock_briefly(&OPEN)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_ipc_export(
    handle: Option<&Handle>,
    ptr: Option<NonNull<u8>>,
    out: Out<'_, Bytes>,
) -> c_int {
    status_in(handle, || {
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
