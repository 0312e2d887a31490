//! A provider of your own, which a config file can name.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::Arc;
use umpool::{Access, Buffer, Config, Error, ErrorKind, MemoryKind, Provider, ProviderInfo, Result};

/// Takes chunks from Rust's global allocator.
struct Heap(ProviderInfo);

impl Heap {
    fn layout(&self, size: usize) -> Result<Layout> {
        Layout::from_size_align(size.max(1), self.0.max_alignment)
            .map_err(|error| Error::new(ErrorKind::InvalidArgument, error.to_string()))
    }
}

// SAFETY: the global allocator gives disjoint private memory, and every chunk has the largest alignment on offer.
unsafe impl Provider for Heap {
    fn info(&self) -> &ProviderInfo {
        &self.0
    }

    fn alloc(&self, size: usize, align: usize) -> Result<NonNull<u8>> {
        if align > self.0.max_alignment {
            return Err(Error::new(ErrorKind::InvalidArgument, "the alignment is not on offer"));
        }
        // SAFETY: the size is not zero.
        let chunk = unsafe { std::alloc::alloc(self.layout(size)?) };
        NonNull::new(chunk).ok_or_else(|| Error::new(ErrorKind::OutOfMemory, "the heap is full"))
    }

    unsafe fn free(&self, ptr: NonNull<u8>, size: usize) -> Result<()> {
        // SAFETY: the chunk came from `alloc` with this size.
        self.layout(size).map(|layout| unsafe { std::alloc::dealloc(ptr.as_ptr(), layout) })
    }
}

fn main() -> Result<()> {
    umpool::register_provider_kind("heap", &["size"], |settings| {
        let mut info = ProviderInfo::new("heap", MemoryKind::System, Access::Direct);
        info.max_alignment = 4096;
        info.capacity = settings.get("size").map(|size| size.to_size()).transpose()?;
        Ok(Arc::new(Heap(info)))
    })?;
    let text = "providers.mine = { kind = 'heap', size = '1GiB' }\npools.main = { kind = 'jemalloc', limit = '50%' }";
    let pool = Config::parse(text)?.open_pool("main")?;
    let values = Buffer::from_slice(&pool, &[1, 2, 3])?.to_vec()?;
    println!("{values:?} from a {pool:?}, with a limit of {:?}", pool.stats().limit_bytes);
    Ok(())
}
