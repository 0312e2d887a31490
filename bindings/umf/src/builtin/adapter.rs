//! A UMF provider as one of ours, so that our pools can run on it.

use super::pool_params::{Kind, Params};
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
    /// For a pool that is to keep all its memory: the start and size of each chunk that it has no use for now.
    kept: Option<Mutex<Vec<(usize, usize)>>>,
}

/// The provider's own code if it caused the error. No `errno` that a pool can meet is this low.
pub fn code_of(error: Error) -> Code {
    error.native_code().filter(|code| (1..=Code::NO_PATH.0).contains(code)).map_or_else(|| error.into(), Code)
}

impl Adapter {
    /// Only the proxy pool asks a user's provider for an alignment of more than a page.
    pub fn new(provider: Provider, params: &Params) -> Self {
        let (builtin, alignment) = (Builtin::behind(&provider), params.alignment());
        let mut info = ProviderInfo::new("umf", MemoryKind::Host, Access::Direct);
        (info.max_alignment, info.survives_fork) = (1 << 40, true);
        if let Some(real) = builtin.as_ref().map(|builtin| builtin.wholes.provider().info()) {
            (info.memory, info.access, info.survives_fork) = (real.memory, real.access, real.survives_fork);
        } else if params.kind != Kind::Proxy {
            let page = fetch(|out| call!(provider.min_page_size(0, out))).ok().filter(|page| page.is_power_of_two());
            info.max_alignment =
                page.unwrap_or(1).clamp(if params.has_small_slabs() { 4096 } else { alignment }, 1 << 40);
        }
        info.alignment = alignment;
        info.granularity = params.granularity.map_or(info.granularity, |size| size.min(1 << 40).next_multiple_of(4096));
        Self { info, provider, builtin, padded: Mutex::default(), kept: params.keep_all.then(Mutex::default) }
    }

    fn give_back(&self, aligned: usize, size: usize) -> Result<()> {
        let padded = lock(&self.padded).remove(&aligned);
        let (start, size) = padded.unwrap_or((aligned, size));
        self.provider.free(start, size).map_err(|code| {
            lock(&self.padded).extend(padded.map(|padded| (aligned, padded)));
            self.error("umfMemoryProviderFree", code)
        })
    }

    fn take_kept(&self, size: usize, align: usize) -> Option<NonNull<u8>> {
        let mut kept = lock(self.kept.as_ref()?);
        let index = kept.iter().position(|chunk| chunk.1 == size && chunk.0.is_multiple_of(align))?;
        pointer(kept.swap_remove(index).0).ok()
    }

    fn real(&self) -> Option<&dyn umpool::Provider> {
        self.builtin.as_ref().map(|builtin| &**builtin.wholes.provider())
    }

    fn error(&self, call: &'static str, code: Code) -> Error {
        let is_full = code == Code::OUT_OF_MEMORY || code == Code::PROVIDER_SPECIFIC && self.builtin.is_some();
        Error::native(if is_full { ErrorKind::OutOfMemory } else { ErrorKind::Native }, call, code.0, "umf_result_t")
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        for (start, size) in self.kept.take().map(|kept| std::mem::take(&mut *lock(&kept))).unwrap_or_default() {
            let _ = self.give_back(start, size);
        }
    }
}

// SAFETY: UMF's providers give distinct chunks of the size asked for, and `alloc` sees to the alignment.
unsafe impl umpool::Provider for Adapter {
    fn info(&self) -> &ProviderInfo {
        &self.info
    }

    fn alloc(&self, size: usize, align: usize) -> Result<NonNull<u8>> {
        if let Some(chunk) = self.take_kept(size, align) {
            return Ok(chunk);
        }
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
        let Some(kept) = &self.kept else { return self.give_back(address(ptr.as_ptr()), size) };
        lock(kept).push((address(ptr.as_ptr()), size));
        Ok(())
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
