//! The `Provider` trait and what a provider says of itself.

use crate::{Error, Pages, Result, Stream, Streams};
use std::{any::Any, ptr::NonNull};

crate::choices! {
    /// Where memory lives.
    pub enum MemoryKind {
        /// Ordinary memory from the OS.
        System = "system",
        /// Memory from the OS or a file, which other processes can map.
        Shared = "shared",
        /// A device's own memory.
        Device = "device",
        /// Pinned host memory that a device can reach.
        Host = "host",
        /// CUDA managed memory, which migrates on demand.
        Managed = "managed",
        /// OpenCL coarse-grain SVM.
        Coarse = "coarse",
        /// OpenCL fine-grain SVM.
        Fine = "fine",
    }
}

crate::choices! {
    /// How the host gets at a provider's bytes.
    pub enum Access {
        /// With ordinary loads and stores.
        Direct = "direct",
        /// With loads and stores between [`Provider::map`] and [`Provider::unmap`].
        Mapped = "mapped",
        /// Only through [`Provider::read`] and [`Provider::write`].
        Copied = "copied",
        /// Not at all: the addresses hold no data.
        None = "none",
    }
}

/// A processor that managed memory can move to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location {
    /// The host.
    Host,
    /// The device with this index.
    Device(u32),
}

/// A hint on how managed memory will be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Advice {
    /// Keep a copy at each reader.
    ReadMostly,
    /// Keep the pages here when possible.
    Prefer(Location),
    /// Keep the pages mapped for this processor, wherever they are.
    AccessedBy(Location),
}

/// One piece of a bulk copy: an address in a provider's memory, and one in the host's.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Transfer {
    pub own: usize,
    pub host: usize,
    pub len: usize,
}

#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    ToHost,
    FromHost,
}

/// The fixed facts about a provider.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct ProviderInfo {
    /// The provider's kind, as in a config file.
    pub kind: &'static str,
    /// Where its memory lives.
    pub memory: MemoryKind,
    /// How the host gets at that memory.
    pub access: Access,
    /// The device's index, if there is a device.
    pub device: Option<u32>,
    /// The least alignment of any block, and the meaning of alignment 0. A power of two up to 4096.
    pub alignment: usize,
    /// The largest alignment that [`Provider::alloc`] accepts. Pools pad to reach more.
    pub max_alignment: usize,
    /// Chunk sizes are multiples of this.
    pub granularity: usize,
    /// The total size, which a limit such as `"90%"` refers to.
    pub capacity: Option<usize>,
    /// Whether a forked child gets its own copy of the chunks.
    pub survives_fork: bool,
    /// The `CUcontext` or `cl_context` in which the memory is valid, or 0.
    #[serde(skip)]
    pub context: usize,
    /// Whether large chunks are private memory for which it has asked for transparent huge pages.
    #[doc(hidden)]
    #[serde(skip)]
    pub advises_huge_pages: bool,
}

impl ProviderInfo {
    /// Facts with cautious defaults: 16-byte alignment, unknown capacity, unusable after `fork`.
    pub fn new(kind: &'static str, memory: MemoryKind, access: Access) -> Self {
        Self {
            kind,
            memory,
            access,
            device: None,
            alignment: 16,
            max_alignment: 16,
            granularity: 1,
            capacity: None,
            survives_fork: false,
            context: 0,
            advises_huge_pages: false,
        }
    }

    /// Refuses what no provider can be asked for.
    #[doc(hidden)]
    pub fn check_request(&self, size: usize, align: usize) -> Result<()> {
        if size == 0 || !align.is_power_of_two() || align > self.max_alignment {
            return Err(Error::argument("a chunk needs a size above 0 and an alignment that the provider offers"));
        }
        if size.saturating_add(align) > isize::MAX as usize / 2 { Err(Error::too_large()) } else { Ok(()) }
    }

    fn require_direct(&self) -> Result<()> {
        match self.access {
            Access::Direct => Ok(()),
            _ => Err(Error::unsupported("this provider cannot read or write its memory")),
        }
    }
}

/// # Safety
/// The stream is alive and not capturing.
unsafe fn wait_for(streams: Option<&dyn Streams>, stream: Stream) -> Result<()> {
    // SAFETY: the caller's promise.
    streams.map_or(Ok(()), |streams| unsafe { streams.record(stream) }?.synchronize())
}

/// A source of chunks of one kind of memory. Only `info`, `alloc` and `free` are required.
///
/// A *range* below is memory inside one live chunk or mapping of this provider, which nothing else uses during the
/// call. Calls on ranges finish before they return.
///
/// A pool may hold a lock while it calls its provider. A call back into that pool then gives an error, finds no blocks,
/// and counts none in its statistics.
///
/// # Safety
///
/// `info` must be true and never change. A chunk must be aligned and sized as asked, overlap no other live chunk, and
/// stay valid until it is freed or the provider is dropped. Every method may be called from any thread.
pub unsafe trait Provider: Any + Send + Sync {
    /// The fixed facts about this provider.
    fn info(&self) -> &ProviderInfo;

    /// Takes a chunk. A refusal for lack of memory has the kind `OutOfMemory`, so that pools trim and retry.
    fn alloc(&self, size: usize, align: usize) -> Result<NonNull<u8>>;

    /// Returns a chunk. After an error the chunk is still live.
    ///
    /// # Safety
    /// `ptr` and `size` are those of one `alloc`, and nothing uses the chunk any more.
    unsafe fn free(&self, ptr: NonNull<u8>, size: usize) -> Result<()>;

    /// Sets `len` bytes to `byte`.
    ///
    /// # Safety
    /// The bytes are a range.
    unsafe fn fill(&self, ptr: NonNull<u8>, byte: u8, len: usize) -> Result<()> {
        self.info().require_direct()?;
        // SAFETY: the host may write this memory, and the caller vouches for the range.
        unsafe { ptr.write_bytes(byte, len) };
        Ok(())
    }

    /// Copies `len` bytes. Either side may be this provider's memory or ordinary host memory.
    ///
    /// # Safety
    /// Each side is a range or valid host memory, and they do not overlap.
    unsafe fn copy(&self, to: NonNull<u8>, from: NonNull<u8>, len: usize) -> Result<()> {
        self.info().require_direct()?;
        // SAFETY: the host may touch this memory, and the caller vouches for both sides.
        unsafe { to.copy_from_nonoverlapping(from, len) };
        Ok(())
    }

    /// Like `fill` with zeros, but it may drop the range's physical memory instead of writing to it.
    ///
    /// # Safety
    /// The bytes are a range.
    #[doc(hidden)]
    unsafe fn zero(&self, ptr: NonNull<u8>, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.fill(ptr, 0, len) }
    }

    /// Whether chunks are plain private mappings: new and purged bytes are zeros, `free` takes any whole pages, and
    /// `resize` works.
    #[doc(hidden)]
    fn is_elastic(&self) -> bool {
        false
    }

    /// Changes a chunk's size without copying. `accept` is asked about each address that it may get.
    ///
    /// # Safety
    /// As for `free`, and both sizes are multiples of the granularity.
    #[doc(hidden)]
    unsafe fn resize(
        &self,
        _ptr: NonNull<u8>,
        _sizes: [usize; 2],
        _align: usize,
        _accept: &dyn Fn(usize) -> Result<()>,
    ) -> Result<NonNull<u8>> {
        Err(Error::unsupported("this provider cannot resize a chunk"))
    }

    /// Like `fill`, but in the order of `stream`. The default waits for it.
    ///
    /// # Safety
    /// The stream is alive, and the bytes are a range for its work.
    #[doc(hidden)]
    unsafe fn fill_on(&self, ptr: NonNull<u8>, byte: u8, len: usize, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise, and the stream's earlier work is done.
        unsafe { wait_for(self.streams(), stream).and_then(|()| self.fill(ptr, byte, len)) }
    }

    /// The same for `copy`, between two ranges.
    ///
    /// # Safety
    /// As for `fill_on`, and the ranges do not overlap.
    #[doc(hidden)]
    unsafe fn copy_on(&self, to: NonNull<u8>, from: NonNull<u8>, len: usize, stream: Stream) -> Result<()> {
        // SAFETY: as above.
        unsafe { wait_for(self.streams(), stream).and_then(|()| self.copy(to, from, len)) }
    }

    /// Pins ordinary host memory, so that `transfer` need not stage it.
    ///
    /// # Safety
    /// The bytes are whole pages of the caller's, which stay mapped until `unpin` has succeeded.
    #[doc(hidden)]
    unsafe fn pin(&self, _host: NonNull<u8>, _len: usize) -> Result<()> {
        Err(Error::unsupported("this provider gains nothing from pinned memory"))
    }

    /// Ends a `pin`.
    ///
    /// # Safety
    /// `host` starts pinned memory, which no copy is using.
    #[doc(hidden)]
    unsafe fn unpin(&self, _host: NonNull<u8>) -> Result<()> {
        Ok(())
    }

    /// Makes many copies, or large ones, as fast as it can.
    ///
    /// # Safety
    /// As for `copy`, for each piece, and no two overlap. With `are_pinned`, each lies within one `pin`.
    #[doc(hidden)]
    unsafe fn transfer(&self, pieces: &[Transfer], direction: Direction, _are_pinned: bool) -> Result<()> {
        let at = |address| NonNull::new(std::ptr::with_exposed_provenance_mut(address)).unwrap_or(NonNull::dangling());
        pieces.iter().try_for_each(|&Transfer { own, host, len }| {
            let (to, from) = if direction == Direction::ToHost { (host, own) } else { (own, host) };
            // SAFETY: the caller's promise.
            unsafe { self.copy(at(to), at(from), len) }
        })
    }

    /// Copies from the host.
    ///
    /// # Safety
    /// `to` starts a range as long as `from`.
    unsafe fn write(&self, to: NonNull<u8>, from: &[u8]) -> Result<()> {
        // SAFETY: the slice is valid host memory, and is only read.
        unsafe { self.copy(to, NonNull::from(from).cast(), from.len()) }
    }

    /// Copies to the host.
    ///
    /// # Safety
    /// `from` starts an initialised range as long as `to`.
    unsafe fn read(&self, to: &mut [u8], from: NonNull<u8>) -> Result<()> {
        if self.info().access == Access::None {
            return Err(Error::unsupported("this provider's memory holds no data"));
        }
        let len = to.len();
        // SAFETY: the slice is valid host memory.
        unsafe { self.copy(NonNull::from(to).cast(), from, len) }
    }

    /// Lets the host touch a range until `unmap`.
    ///
    /// # Safety
    /// The bytes are a range.
    unsafe fn map(&self, _ptr: NonNull<u8>, _len: usize) -> Result<()> {
        self.info().require_direct()
    }

    /// Ends a `map`.
    ///
    /// # Safety
    /// `ptr` was mapped, and the host has finished with it.
    unsafe fn unmap(&self, _ptr: NonNull<u8>) -> Result<()> {
        self.info().require_direct()
    }

    /// Drops a range's contents, and its physical memory where that is possible. The addresses stay usable.
    ///
    /// # Safety
    /// The bytes are a range.
    unsafe fn purge(&self, _ptr: NonNull<u8>, _len: usize) -> Result<()> {
        Err(Error::unsupported("this provider cannot purge"))
    }

    /// Starts moving managed memory, in the order of `stream`.
    ///
    /// # Safety
    /// The bytes lie in a live chunk, and the stream is alive.
    unsafe fn prefetch(&self, _ptr: NonNull<u8>, _len: usize, _to: Location, _stream: Stream) -> Result<()> {
        Err(Error::unsupported("only managed memory can be prefetched"))
    }

    /// Gives or, with `on` false, withdraws a hint on managed memory.
    ///
    /// # Safety
    /// The bytes lie in a live chunk.
    unsafe fn advise(&self, _ptr: NonNull<u8>, _len: usize, _advice: Advice, _on: bool) -> Result<()> {
        Err(Error::unsupported("only managed memory takes advice"))
    }

    /// Lets work on another device use this provider's pages, present and future, and makes clearing wait for that
    /// device too. Chunks need the driver's own peer access as well.
    fn allow_peer(&self, _device: u32) -> Result<()> {
        Err(Error::unsupported("this provider has no peers"))
    }

    /// Physical pages apart from addresses, if the provider has them.
    fn pages(&self) -> Option<&dyn Pages> {
        None
    }

    /// Streams, if work on this memory can be asynchronous.
    fn streams(&self) -> Option<&dyn Streams> {
        None
    }

    /// Export to other processes. Only built-in providers have it.
    #[doc(hidden)]
    fn sharing(&self) -> Option<&dyn crate::sharing::Sharing> {
        None
    }
}
