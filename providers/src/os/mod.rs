//! Memory from the OS.

mod numa;
mod pages;

use crate::params::Values;
use crate::sys::{self, HUGE_PAGE};
use crate::{Access, HugePages, MemoryKind, Pages, Provider, ProviderInfo, Result};
pub(crate) use numa::MAX_NODES;
use std::{ptr::NonNull, sync::Mutex};

pub(crate) struct Os {
    info: ProviderInfo,
    huge_pages: HugePages,
    placement: Option<numa::Placement>,
    page_file: Mutex<pages::PageFile>,
}

impl Os {
    pub(crate) fn new(values: &Values) -> Result<Self> {
        let info = ProviderInfo {
            max_alignment: 1 << 40,
            granularity: if values.huge_pages == HugePages::Reserved { HUGE_PAGE } else { sys::page_size() },
            capacity: Some(sys::total_memory()),
            survives_fork: true,
            ..ProviderInfo::new("os", MemoryKind::System, Access::Direct)
        };
        let placement = numa::Placement::new(values)?;
        Ok(Self { info, huge_pages: values.huge_pages, placement, page_file: Mutex::default() })
    }

    /// Applies the huge-page and NUMA settings to a new mapping.
    fn place(&self, at: NonNull<u8>, len: usize) -> Result<()> {
        match self.huge_pages {
            HugePages::Transparent if len >= HUGE_PAGE => sys::advise_huge(at, len, true),
            HugePages::Off => sys::advise_huge(at, len, false),
            _ => {}
        }
        self.placement.as_ref().map_or(Ok(()), |placement| placement.apply(at, len))
    }
}

// SAFETY: every chunk is a private mapping of its own.
unsafe impl Provider for Os {
    fn info(&self) -> &ProviderInfo {
        &self.info
    }

    fn alloc(&self, size: usize, align: usize) -> Result<NonNull<u8>> {
        self.info.check_request(size, align)?;
        let chunk = match self.huge_pages {
            HugePages::Reserved => sys::map_huge(size, align)
                .map_err(|error| error.context("too few huge pages are reserved; raise vm.nr_hugepages"))?,
            HugePages::Transparent if size >= HUGE_PAGE => sys::map(size, align.max(HUGE_PAGE))?,
            _ => sys::map(size, align)?,
        };
        // SAFETY: nobody has seen the chunk.
        self.place(chunk, size).inspect_err(|_| drop(unsafe { self.free(chunk, size) }))?;
        Ok(chunk)
    }

    unsafe fn free(&self, ptr: NonNull<u8>, size: usize) -> Result<()> {
        // SAFETY: this is the whole mapping that `alloc` made.
        unsafe { sys::unmap(ptr, size.next_multiple_of(self.info.granularity)) }
    }

    unsafe fn purge(&self, ptr: NonNull<u8>, len: usize) -> Result<()> {
        let page = self.info.granularity;
        let head = ptr.addr().get().wrapping_neg() % page;
        match len.saturating_sub(head) / page * page {
            0 => Ok(()),
            // SAFETY: these whole pages lie inside the caller's range.
            whole => unsafe { sys::purge(ptr.add(head), whole) },
        }
    }

    fn pages(&self) -> Option<&dyn Pages> {
        Some(self)
    }
}
