//! Memory from the OS: private, shared, or in a file.

mod numa;
mod page_file;
mod pages;
mod private;
pub(crate) mod shared;

use crate::params::Values;
use crate::sharing::{Mappings, Sharing};
use crate::sys::{self, HUGE_PAGE};
use crate::{Access, HugePages, MemoryKind, Pages, Provider, ProviderInfo, Result};
use page_file::PageFile;
use std::{os::fd::AsFd, ptr::NonNull, sync::Mutex};

pub(crate) struct Os {
    info: ProviderInfo,
    huge_pages: HugePages,
    placement: Option<numa::Placement>,
    page_file: Mutex<Option<PageFile>>,
    mappings: Mappings,
}

impl Os {
    pub(crate) fn new(values: &Values) -> Result<Self> {
        let open = || PageFile::open(values.path.as_ref()).map_err(|error| error.context(&values.path));
        let file = (!values.path.is_empty()).then(open).transpose()?;
        let room = |PageFile { file, .. }: &PageFile| {
            Some(sys::free_space(file.as_fd())? + file.metadata().ok()?.len() as usize)
        };
        let memory = if values.shared { MemoryKind::Shared } else { MemoryKind::System };
        let info = ProviderInfo {
            max_alignment: 1 << 40,
            granularity: if values.huge_pages == HugePages::Reserved { HUGE_PAGE } else { sys::page_size() },
            capacity: file.as_ref().map_or_else(|| Some(sys::total_memory()), room),
            survives_fork: !values.shared,
            ..ProviderInfo::new(if file.is_some() { "file" } else { "os" }, memory, Access::Direct)
        };
        let placement = numa::Placement::new(values)?;
        Ok(Self {
            info,
            huge_pages: values.huge_pages,
            placement,
            page_file: file.into(),
            mappings: Mappings::default(),
        })
    }

    fn is_shared(&self) -> bool {
        self.info.memory == MemoryKind::Shared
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
        if self.is_shared() {
            return self.alloc_shared(size, align);
        }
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
        unsafe {
            if self.is_shared() {
                self.free_shared(ptr)
            } else {
                sys::unmap(ptr, size.next_multiple_of(self.info.granularity))
            }
        }
    }

    unsafe fn purge(&self, ptr: NonNull<u8>, len: usize) -> Result<()> {
        let page = self.info.granularity;
        let head = ptr.addr().get().wrapping_neg() % page;
        match len.saturating_sub(head) / page * page {
            0 => Ok(()),
            whole if self.is_shared() => self.purge_shared(ptr.addr().get() + head, whole),
            // SAFETY: these whole pages lie inside the caller's range.
            whole => unsafe { sys::purge(ptr.add(head), whole) },
        }
    }

    fn pages(&self) -> Option<&dyn Pages> {
        Some(self)
    }

    fn sharing(&self) -> Option<&dyn Sharing> {
        self.is_shared().then_some(self)
    }
}
