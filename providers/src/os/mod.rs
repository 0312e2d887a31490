//! Memory from the OS: private, shared, or in a file.

pub(crate) mod numa;
mod page_file;
mod pages;
mod private;
pub(crate) mod shared;

use crate::params::Values;
use crate::sharing::{Mappings, Sharing};
use crate::sys::{self, HUGE_PAGE};
use crate::{Access, Error, HugePages, MemoryKind, Pages, Provider, ProviderInfo, Result};
use page_file::PageFile;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{os::fd::AsFd, ptr::NonNull, sync::Mutex};

/// From this size, new zero pages cost less than writing zeros to all of a block, of which little may be used.
const PURGE_TO_ZERO: usize = 4 << 20;

pub(crate) struct Os {
    info: ProviderInfo,
    huge_pages: HugePages,
    placement: Option<numa::Placement>,
    page_file: Mutex<Option<PageFile>>,
    /// Whether some of its memory is mapped from that file.
    has_pages: AtomicBool,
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
            advises_huge_pages: !values.shared && values.huge_pages == HugePages::Transparent,
            ..ProviderInfo::new(if file.is_some() { "file" } else { "os" }, memory, Access::Direct)
        };
        let placement = numa::Placement::new(values)?;
        Ok(Self {
            info,
            huge_pages: values.huge_pages,
            placement,
            page_file: file.into(),
            has_pages: false.into(),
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
            whole => unsafe { sys::purge(ptr.add(head), whole, self.has_pages.load(Relaxed)) },
        }
    }

    unsafe fn zero(&self, ptr: NonNull<u8>, len: usize) -> Result<()> {
        let (start, page) = (ptr.addr().get(), self.info.granularity);
        let (head, tail) = (start.wrapping_neg() % page, (start + len) % page);
        // SAFETY: the caller vouches for the range. Purged pages of private memory read as zeros.
        unsafe {
            if len >= PURGE_TO_ZERO && !self.is_shared() && self.purge(ptr, len).is_ok() {
                ptr.write_bytes(0, head);
                ptr.add(len - tail).write_bytes(0, tail);
            } else {
                ptr.write_bytes(0, len);
            }
        }
        Ok(())
    }

    fn is_elastic(&self) -> bool {
        !self.is_shared() && self.huge_pages != HugePages::Reserved
    }

    unsafe fn resize(
        &self,
        ptr: NonNull<u8>,
        [old, new]: [usize; 2],
        align: usize,
        accept: &dyn Fn(usize) -> Result<()>,
    ) -> Result<NonNull<u8>> {
        self.info.check_request(new, align)?;
        self.is_elastic().then_some(()).ok_or_else(|| Error::unsupported("only private memory can be remapped"))?;
        accept(ptr.addr().get())?;
        // SAFETY: the chunk is the caller's, and the reservation is ours.
        let resized = unsafe {
            sys::remap(ptr, old, new, None).or_else(|_| {
                let to = sys::reserve(new, if new >= HUGE_PAGE { align.max(HUGE_PAGE) } else { align })?;
                accept(to.addr().get()).inspect_err(|_| drop(sys::unmap(to, new)))?;
                // After a failure the kernel may have unmapped the reservation, so it is not ours to unmap any more.
                sys::remap(ptr, old, new, Some(to))
            })
        }?;
        // The mapping keeps its NUMA policy, and so this can only add the advice on huge pages.
        let _ = self.place(resized, new);
        Ok(resized)
    }

    fn pages(&self) -> Option<&dyn Pages> {
        Some(self)
    }

    fn sharing(&self) -> Option<&dyn Sharing> {
        self.is_shared().then_some(self)
    }
}
