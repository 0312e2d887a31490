//! A provider over one region of memory that exists already.

use crate::os::Os;
use crate::ranges::Ranges;
use crate::sharing::Sharing;
use crate::{Access, Advice, Error, ErrorKind, Keep, Location, MemoryKind, Provider, ProviderInfo, ProviderKind};
use crate::{ProviderParams, Region, Result, Stream, Streams, lock};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

struct Fixed {
    info: ProviderInfo,
    free: Mutex<Ranges>,
    _owner: Option<Keep>,
    /// Reads, writes and orders work on the region's bytes.
    outer: Arc<dyn Provider>,
    may_purge: bool,
}

/// A chunk that is freed with its region.
struct Own(Arc<dyn Provider>, usize, usize);

impl Drop for Own {
    fn drop(&mut self) {
        // SAFETY: the region is gone, and every pool on it.
        let _ = NonNull::new(self.1 as *mut u8).map(|start| unsafe { self.0.free(start, self.2) });
    }
}

fn ordinary_memory() -> Result<Arc<dyn Provider>> {
    Ok(Arc::new(Os::new(&ProviderParams::new(ProviderKind::Os).values)?))
}

impl Region {
    /// Takes over a slice of ordinary memory for good.
    pub fn from_slice(bytes: &'static mut [u8]) -> Result<Self> {
        let size = bytes.len();
        // SAFETY: nobody else can ever use the bytes.
        unsafe { Self::from_raw(NonNull::from(bytes).cast(), size, None) }
    }

    /// Wraps `size` bytes of ordinary memory.
    ///
    /// # Safety
    /// The host can read and write the bytes, and nothing else uses them, as long as `owner` lives or, without an
    /// owner, as long as this value and everything built on it.
    pub unsafe fn from_raw(start: NonNull<u8>, size: usize, owner: Option<Keep>) -> Result<Self> {
        let os = ordinary_memory()?;
        let info = ProviderInfo::new("fixed", MemoryKind::System, Access::Direct);
        // The bytes may be a file's or a static's, which a purge would not simply drop.
        Self::new(start, size, Fixed { info, free: Mutex::default(), _owner: owner, outer: os, may_purge: false })
    }

    /// Wraps memory that came from `outer`, and is of its kind.
    ///
    /// # Safety
    /// The bytes are live, and nothing else uses them, as long as `owner` lives.
    #[doc(hidden)]
    pub unsafe fn within(outer: Arc<dyn Provider>, start: NonNull<u8>, size: usize, owner: Keep) -> Result<Self> {
        let info = ProviderInfo { kind: "fixed", survives_fork: false, ..outer.info().clone() };
        Self::new(start, size, Fixed { info, free: Mutex::default(), _owner: Some(owner), outer, may_purge: true })
    }

    /// New memory from the OS.
    pub(crate) fn anonymous(size: usize) -> Result<Self> {
        let os = ordinary_memory()?;
        let start = os.alloc(size, 4096)?;
        let owner = Arc::new(Own(os.clone(), start.as_ptr().expose_provenance(), size));
        // SAFETY: only `owner` frees the chunk.
        unsafe { Self::within(os, start, size, owner) }
    }

    fn new(start: NonNull<u8>, size: usize, mut fixed: Fixed) -> Result<Self> {
        let start = start.as_ptr().expose_provenance();
        let end = start.checked_add(size).filter(|&end| size > 0 && end <= isize::MAX as usize);
        fixed.free = Ranges::new(start..end.ok_or_else(|| Error::argument("a region needs a size above 0"))?).into();
        (fixed.info.capacity, fixed.info.max_alignment, fixed.info.granularity) = (Some(size), 1 << 40, 1);
        Ok(Self(Arc::new(fixed)))
    }
}

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*);)+) => {$(
        unsafe fn $name(&self, $($argument: $type),*) -> Result<()> {
            // SAFETY: a range of this provider is one of the outer provider.
            unsafe { self.outer.$name($($argument),*) }
        }
    )+};
}

// SAFETY: chunks are disjoint parts of the region, which `_owner` keeps alive.
unsafe impl Provider for Fixed {
    fn info(&self) -> &ProviderInfo {
        &self.info
    }

    fn alloc(&self, size: usize, align: usize) -> Result<NonNull<u8>> {
        self.info.check_request(size, align)?;
        let start = lock(&self.free).take(size, align.max(self.info.alignment));
        let start = start.and_then(|start| NonNull::new(std::ptr::with_exposed_provenance_mut(start)));
        start.ok_or_else(|| Error::new(ErrorKind::OutOfMemory, "the fixed region has no such room"))
    }

    unsafe fn free(&self, ptr: NonNull<u8>, size: usize) -> Result<()> {
        lock(&self.free).give(ptr.addr().get(), size);
        Ok(())
    }

    unsafe fn purge(&self, ptr: NonNull<u8>, len: usize) -> Result<()> {
        if !self.may_purge {
            return Err(Error::unsupported("this region cannot be purged"));
        }
        // SAFETY: as in `forward`.
        unsafe { self.outer.purge(ptr, len) }
    }

    forward! {
        fill(ptr: NonNull<u8>, byte: u8, len: usize);
        copy(to: NonNull<u8>, from: NonNull<u8>, len: usize);
        write(to: NonNull<u8>, from: &[u8]);
        read(to: &mut [u8], from: NonNull<u8>);
        map(ptr: NonNull<u8>, len: usize);
        unmap(ptr: NonNull<u8>);
        prefetch(ptr: NonNull<u8>, len: usize, to: Location, stream: Stream);
        advise(ptr: NonNull<u8>, len: usize, advice: Advice, on: bool);
    }

    fn allow_peer(&self, device: u32) -> Result<()> {
        self.outer.allow_peer(device)
    }

    fn streams(&self) -> Option<&dyn Streams> {
        self.outer.streams()
    }

    fn sharing(&self) -> Option<&dyn Sharing> {
        self.outer.sharing()
    }
}
