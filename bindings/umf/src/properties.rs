//! What can be asked of a pointer.

use crate::abi::{Code, Out, Outcome, address, answer, call, fetch, given, pointer, require, status};
use crate::opened;
use crate::tracker::{self, Chunk};
use std::ffi::c_int;
use std::sync::Arc;

pub const POINTER_TYPE: c_int = 20;
pub const CONTEXT: c_int = 21;
pub const DEVICE: c_int = 22;

/// The properties that every chunk has, each of eight bytes.
fn common(chunk: &Chunk, id: c_int) -> Option<usize> {
    match id {
        0 => Some(chunk.provider.handle),
        1 => Some(chunk.owner),
        10 => Some(chunk.start),
        11 => Some(chunk.size),
        12 => Some(chunk.id as usize),
        _ => None,
    }
}

fn size_of_property(chunk: &Chunk, id: c_int) -> Outcome<usize> {
    let provider = chunk.provider;
    match id {
        -1 => Err(Code::INVALID),
        POINTER_TYPE => Ok(4),
        _ if common(chunk, id).is_some() => Ok(8),
        _ => fetch(|out| call!(provider.property_size(id, out))),
    }
}

/// # Safety
/// `to` is null or has room for the value.
pub unsafe fn store<T>(to: usize, value: T) -> Outcome {
    // SAFETY: the caller's promise.
    pointer(to).map(|to| unsafe { to.cast().write_unaligned(value) })
}

#[unsafe(no_mangle)]
extern "C" fn umfPoolByPtr(block: usize, out: Out<usize>) -> Code {
    let owner = tracker::find(block, |chunk| chunk.owner);
    status(|| given(out).map(|out| *out = owner.unwrap_or(0)).and(owner.map(drop)))
}

#[unsafe(no_mangle)]
extern "C" fn umfGetMemoryPropertiesHandle(block: usize, out: Out<usize>) -> Code {
    let own = || tracker::find(block, |chunk| address(Arc::as_ptr(chunk)));
    answer(out, || own().or_else(|_| opened::find(block, |chunk| address(chunk))))
}

#[unsafe(no_mangle)]
extern "C" fn umfGetMemoryPropertySize(chunk: Option<&Chunk>, id: c_int, out: Out<usize>) -> Code {
    answer(out, || size_of_property(given(chunk)?, id))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umfGetMemoryProperty(chunk: Option<&Chunk>, id: c_int, out: usize, room: usize) -> Code {
    status(|| {
        let chunk = given(chunk.filter(|_| out != 0))?;
        require(size_of_property(chunk, id)? <= room)?;
        let provider = chunk.provider;
        if let Some(value) = common(chunk, id) {
            // SAFETY: `out` has room for the property.
            return unsafe { store(out, value) };
        }
        match call!(provider.property(chunk.start, id, out)) {
            // SAFETY: as above.
            Err(Code::UNSUPPORTED) if id == POINTER_TYPE => unsafe { store(out, 0u32) },
            outcome => outcome,
        }
    })
}
