//! A UMF provider as one of ours, so that our pools can run on it.

use super::provider::Provider as Builtin;
use crate::abi::{Code, address, call, fetch, pointer};
use crate::provider::Provider;
use std::collections::HashMap;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use umpool::{Access, Error, ErrorKind, MemoryKind, ProviderInfo, Result};
use umpool_providers::{lock, sharing::Sharing};

pub struct Adapter {
    info: ProviderInfo,
    provider: Provider,
    /// Kept alive, since a pool outlives its handle while another process has one of its blocks open.
    builtin: Option<Arc<Builtin>>,
    /// The real start and size of each chunk for which the provider ignored the alignment.
    padded: Mutex<HashMap<usize, (usize, usize)>>,
}

/// The provider's own code if it caused the error. No `errno` that a pool can meet is this low.
pub fn code_of(error: Error) -> Code {
    error.native_code().filter(|code| (1..=Code::NO_PATH.0).contains(code)).map_or_else(|| error.into(), Code)
}

impl Adapter {
    /// `alignment` is that of every block. Unless `passes_any_alignment`, a user's provider is asked for a page at most.
    pub fn new(provider: Provider, alignment: usize, passes_any_alignment: bool) -> Self {
        let builtin = Builtin::behind(&provider);
        let mut info = ProviderInfo::new("umf", MemoryKind::Host, Access::Direct);
        (info.max_alignment, info.survives_fork) = (1 << 40, true);
        if let Some(real) = builtin.as_ref().map(|builtin| builtin.wholes.provider().info()) {
            (info.memory, info.access, info.survives_fork) = (real.memory, real.access, real.survives_fork);
        } else if !passes_any_alignment {
            let page = fetch(|out| call!(provider.min_page_size(0, out))).ok().filter(|page| page.is_power_of_two());
            info.max_alignment = page.unwrap_or(1).clamp(alignment, 1 << 40);
        }
        info.alignment = alignment;
        Self { info, provider, builtin, padded: Mutex::default() }
    }

    fn real(&self) -> Option<&dyn umpool::Provider> {
        self.builtin.as_ref().map(|builtin| &**builtin.wholes.provider())
    }

    fn error(&self, call: &'static str, code: Code) -> Error {
        let is_full = code == Code::OUT_OF_MEMORY || code == Code::PROVIDER_SPECIFIC && self.builtin.is_some();
        Error::native(if is_full { ErrorKind::OutOfMemory } else { ErrorKind::Native }, call, code.0, "umf_result_t")
    }
}

// SAFETY: UMF's providers give distinct chunks of the size asked for, and `alloc` sees to the alignment.
unsafe impl umpool::Provider for Adapter {
    fn info(&self) -> &ProviderInfo {
        &self.info
    }

    fn alloc(&self, size: usize, align: usize) -> Result<NonNull<u8>> {
        let aligned = self.provider.alloc(size, if align == 1 { 0 } else { align }).and_then(|start| {
            if start.is_multiple_of(align) {
                return Ok(start);
            }
            self.provider.free(start, size)?;
            let start = self.provider.alloc(size + align, 0)?;
            lock(&self.padded).insert(start.next_multiple_of(align), (start, size + align));
            Ok(start.next_multiple_of(align))
        });
        let chunk = aligned.and_then(|start| pointer(start).or(Err(Code::OUT_OF_MEMORY)));
        chunk.map_err(|code| self.error("umfMemoryProviderAlloc", code))
    }

    unsafe fn free(&self, ptr: NonNull<u8>, size: usize) -> Result<()> {
        let aligned = address(ptr.as_ptr());
        let padded = lock(&self.padded).remove(&aligned);
        let (start, size) = padded.unwrap_or((aligned, size));
        self.provider.free(start, size).map_err(|code| {
            lock(&self.padded).extend(padded.map(|padded| (aligned, padded)));
            self.error("umfMemoryProviderFree", code)
        })
    }

    unsafe fn fill(&self, ptr: NonNull<u8>, byte: u8, len: usize) -> Result<()> {
        // SAFETY: the caller's promise. UMF, too, takes the memory of a user's provider to be the host's.
        unsafe {
            let Some(real) = self.real() else {
                ptr.write_bytes(byte, len);
                return Ok(());
            };
            real.fill(ptr, byte, len)
        }
    }

    unsafe fn copy(&self, to: NonNull<u8>, from: NonNull<u8>, len: usize) -> Result<()> {
        // SAFETY: as in `fill`.
        unsafe {
            let Some(real) = self.real() else {
                to.copy_from_nonoverlapping(from, len);
                return Ok(());
            };
            real.copy(to, from, len)
        }
    }

    fn sharing(&self) -> Option<&dyn Sharing> {
        self.real()?.sharing()
    }
}
