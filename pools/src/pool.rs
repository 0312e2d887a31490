//! The `Pool` trait.

use crate::contract::clearing_of;
use crate::inside::Inside;
use crate::{Client, Scope, Stats};
use std::{any::Any, ptr::NonNull, sync::Arc};
use umpool_providers::{Error, Keep, OutOfMemory, Provider, Result, Stream};

/// A live block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Block {
    /// The address of its first byte.
    pub address: usize,
    /// Its usable size, which may be more than was asked for.
    pub size: usize,
}

impl Block {
    /// A block at `address`.
    pub fn new(address: usize, size: usize) -> Self {
        Self { address, size }
    }

    /// Whether `address` lies inside it.
    pub fn contains(&self, address: usize) -> bool {
        address.wrapping_sub(self.address) < self.size
    }
}

/// Runs, with no lock held, when a pool is about to report that it is out of memory.
pub type OutOfMemoryHandler = Arc<dyn Fn(&OutOfMemory) + Send + Sync>;

pub(crate) fn not_live(address: usize) -> Error {
    Error::pointer(address, "is not the start of a live block of this pool: it is freed, interior or foreign")
}

pub(crate) fn is_aligned(ptr: NonNull<u8>, align: usize) -> bool {
    align == 0 || align.is_power_of_two() && ptr.addr().get().is_multiple_of(align)
}

pub(crate) fn keeps_its_place(ptr: NonNull<u8>, usable: usize, size: usize, align: usize) -> bool {
    is_aligned(ptr, align) && (usable / 2..=usable).contains(&size)
}

/// A block that grows in small steps gets an eighth more if there is room, so that it moves ever more rarely.
pub(crate) fn with_headroom<T>(usable: usize, size: usize, take: impl Fn(usize) -> Result<T>) -> Result<T> {
    let roomy = usable + usable / 8;
    if size > usable && size < roomy { take(roomy).or_else(|_| take(size)) } else { take(size) }
}

/// Copies a block to a new one and frees it. After an error, it is the new one that is freed.
///
/// # Safety
/// Both blocks are the caller's, and each has at least `len` bytes.
pub(crate) unsafe fn move_block<P: Pool + ?Sized>(
    pool: &P,
    to: NonNull<u8>,
    from: NonNull<u8>,
    len: usize,
) -> Result<NonNull<u8>> {
    // SAFETY: the caller's promise.
    unsafe { pool.provider().copy(to, from, len).and_then(|()| pool.free(from)).inspect_err(|_| drop(pool.free(to))) }?;
    Ok(to)
}

/// The same in the order of a stream.
///
/// # Safety
/// As for `move_block` and `Pool::free_async`.
pub(crate) unsafe fn move_block_on<P: Pool + ?Sized>(
    pool: &P,
    [to, from]: [NonNull<u8>; 2],
    len: usize,
    stream: Stream,
) -> Result<NonNull<u8>> {
    // SAFETY: the caller's promise.
    unsafe {
        let moved = pool.provider().copy_on(to, from, len, stream).and_then(|()| pool.free_async(from, stream));
        moved.map(|()| to).inspect_err(|_| drop(pool.free_async(to, stream)))
    }
}

/// For a pool around another, in the field `$inner`: passes on the methods that no such pool adds to.
macro_rules! forward {
    ($inner:tt) => {
        forward! { $inner:
            fn kind() -> &'static str;
            fn provider() -> &Arc<dyn Provider>;
            fn set_limit(limit_bytes: Option<usize>) -> Result<()>;
            fn reset_peaks() -> ();
            fn on_out_of_memory(handler: OutOfMemoryHandler) -> Result<()>;
            fn detach(stream: Stream) -> Result<()>;
            fn end_capture(stream: Stream) -> Result<()>;
            fn hold(ptr: NonNull<u8>) -> Result<Keep>;
            fn set_lent(ptr: NonNull<u8>, lent: bool) -> Result<()>;
            fn wake() -> Result<()>;
            fn inside() -> Option<&dyn Inside>;
        }
        forward! { $inner:
            unsafe fn record_use(ptr: NonNull<u8>, stream: Stream);
            unsafe fn attach(stream: Stream, owner: Option<Keep>);
            unsafe fn begin_capture(stream: Stream, scope: &Scope);
            unsafe fn sleep(keep_contents: bool);
            unsafe fn move_back();
        }
    };
    ($inner:tt: $(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)+) => {$(
        fn $name(&self, $($argument: $type),*) -> $result {
            self.$inner.$name($($argument),*)
        }
    )+};
    ($inner:tt: $(unsafe fn $name:ident($($argument:ident: $type:ty),*);)+) => {$(
        unsafe fn $name(&self, $($argument: $type),*) -> Result<()> {
            // SAFETY: the caller's promise is the same.
            unsafe { self.$inner.$name($($argument),*) }
        }
    )+};
}
pub(crate) use forward;

fn lacks<T>() -> Result<T> {
    Err(Error::unsupported("this pool does not have that ability"))
}

/// Hands out one provider's memory in blocks. A pool of your own needs only the first six methods.
///
/// ```
/// # use umpool_pools::{PoolKind, PoolParams};
/// # use umpool_providers::{ProviderKind, ProviderParams};
/// let pool = PoolParams::new(PoolKind::Jemalloc).build(ProviderParams::new(ProviderKind::Os).build()?)?;
/// let block = pool.alloc(100, 64)?;
/// assert!(pool.usable_size(block)? >= 100);
/// // SAFETY: the block is ours, and nothing uses it.
/// unsafe { pool.free(block) }?;
/// assert_eq!(pool.stats().live_bytes, 0);
/// # Ok::<(), umpool_providers::Error>(())
/// ```
///
/// # Safety
///
/// A block is memory of `provider()`, sized and aligned as asked. It overlaps no other live block, and stays valid
/// until it is freed or the pool is dropped. A block from `alloc` has no device work pending on it.
pub unsafe trait Pool: Any + Send + Sync {
    /// The pool's kind, as in a config file.
    fn kind(&self) -> &'static str;

    /// Where its memory comes from.
    fn provider(&self) -> &Arc<dyn Provider>;

    /// Takes a block. `align` is a power of two, or 0 for the provider's default. Size 0 gives a distinct block.
    fn alloc(&self, size: usize, align: usize) -> Result<NonNull<u8>>;

    /// Returns a block. A double, interior or foreign free is an error and changes nothing.
    ///
    /// # Safety
    /// If `ptr` starts a live block, the caller owns it, stops using it, and has no device work pending on it.
    unsafe fn free(&self, ptr: NonNull<u8>) -> Result<()>;

    /// The live block that holds `address`.
    fn block_at(&self, address: usize) -> Option<Block>;

    /// The pool's statistics.
    fn stats(&self) -> Stats;

    /// Every live block, in address order. Empty if the pool cannot list them.
    fn live_blocks(&self) -> Vec<Block> {
        Vec::new()
    }

    /// The usable size of the block that starts at `ptr`.
    fn usable_size(&self, ptr: NonNull<u8>) -> Result<usize> {
        let address = ptr.addr().get();
        let block = self.block_at(address).filter(|block| block.address == address);
        block.map(|block| block.size).ok_or_else(|| not_live(address))
    }

    /// Takes a block for `count` items of `size` bytes, all zero.
    fn alloc_zeroed(&self, count: usize, size: usize, align: usize) -> Result<NonNull<u8>> {
        let size = count.checked_mul(size).ok_or_else(Error::too_large)?;
        let block = self.alloc(size, align)?;
        // SAFETY: the block is new, and nobody else has it.
        unsafe { self.provider().zero(block, size).inspect_err(|_| drop(self.free(block))) }?;
        Ok(block)
    }

    /// Resizes a block, keeping its contents. It may move. After an error the old block is still live.
    ///
    /// # Safety
    /// As for `free`.
    unsafe fn realloc(&self, ptr: NonNull<u8>, size: usize, align: usize) -> Result<NonNull<u8>> {
        let usable = self.usable_size(ptr)?;
        if keeps_its_place(ptr, usable, size, align) {
            return Ok(ptr);
        }
        // SAFETY: the caller's promise, and the new block has at least that many bytes.
        with_headroom(usable, size, |size| self.alloc(size, align))
            .and_then(|to| unsafe { move_block(self, to, ptr, size.min(usable)) })
    }

    /// Takes a block that has addresses for `max_size` bytes and memory for `size`, and so can be resized without moving.
    /// It needs a `stream` pool with pages.
    fn alloc_reserved(&self, _size: usize, _max_size: usize) -> Result<NonNull<u8>> {
        lacks()
    }

    /// Resizes a block of `alloc_reserved`, up to its `max_size`. New bytes are not initialised.
    ///
    /// # Safety
    /// The caller owns the block. Work may be pending on the bytes that it keeps, and on no others.
    unsafe fn resize_reserved(&self, _ptr: NonNull<u8>, _size: usize) -> Result<()> {
        lacks()
    }

    /// Waits for all work, and releases all memory. Every live block keeps its address, and so does every graph.
    /// It needs a `stream` pool with pages, and refuses during a capture or while a block is exported.
    ///
    /// Until [`wake`](Self::wake), frees work and allocations fail. After an error the pool is awake and unchanged.
    ///
    /// # Safety
    /// From this call until a wake has succeeded, nothing reads or writes the pool's memory, on the host or by new work
    /// on a device, and no reference to it exists. Without `keep_contents`, every block then holds unspecified bytes.
    unsafe fn sleep(&self, _keep_contents: bool) -> Result<()> {
        lacks()
    }

    /// Ends a sleep, if the pool is in one. Like `trim`, it waits for the work on what has been freed meanwhile.
    /// After an error it still sleeps, and has lost nothing.
    fn wake(&self) -> Result<()> {
        Ok(())
    }

    /// If live blocks have overflowed to host pages, waits for all work, and moves to the device as much as has room there.
    /// Their addresses stay. It does nothing during a capture.
    ///
    /// # Safety
    /// No other thread uses such a block meanwhile, or queues work on one.
    unsafe fn move_back(&self) -> Result<()> {
        Ok(())
    }

    /// Gives cached memory back until at most `keep_bytes` are held, or none is left to give.
    /// It waits for device work on freed blocks: after an owner-stream free, for that of every stream.
    fn trim(&self, _keep_bytes: usize) -> Result<()> {
        Ok(())
    }

    /// Changes the limit on bytes held, and trims to it. Live blocks stay.
    fn set_limit(&self, _limit_bytes: Option<usize>) -> Result<()> {
        lacks()
    }

    /// Makes the peaks in `stats` start again from the present values.
    fn reset_peaks(&self) {}

    /// Adds a handler that runs before an out-of-memory error. It may free blocks: the request is then tried again.
    fn on_out_of_memory(&self, _handler: OutOfMemoryHandler) -> Result<()> {
        lacks()
    }

    /// Takes a block for work queued on `stream` from now on. Any other use must be ordered after this point.
    ///
    /// # Safety
    /// The stream is alive, and belongs to the provider's driver.
    unsafe fn alloc_async(&self, size: usize, align: usize, stream: Stream) -> Result<NonNull<u8>> {
        // SAFETY: the caller's promise.
        match self.provider().streams().map(|streams| unsafe { streams.capture(stream) }).transpose()?.flatten() {
            Some(_) => Err(Error::unsupported("this pool cannot allocate during graph capture")),
            None => self.alloc(size, align),
        }
    }

    /// Returns a block once the work now queued on `stream` is done. The default waits for that work.
    ///
    /// # Safety
    /// As for `free` and `alloc_async`, except that work may be pending on `stream`, and on those given to `record_use`.
    unsafe fn free_async(&self, ptr: NonNull<u8>, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise, and the stream's work is done before the free.
        unsafe {
            if let Some(streams) = self.provider().streams() {
                if streams.capture(stream)?.is_some() {
                    return Err(Error::unsupported("this pool cannot free during graph capture"));
                }
                streams.record(stream)?.synchronize()?;
            }
            self.free(ptr)
        }
    }

    /// Like `realloc`, in the order of `stream`.
    ///
    /// # Safety
    /// As for `free_async`. The new block is used as one of `alloc_async` is.
    unsafe fn realloc_async(&self, ptr: NonNull<u8>, size: usize, align: usize, stream: Stream) -> Result<NonNull<u8>> {
        let usable = self.usable_size(ptr)?;
        // SAFETY: the caller's promise, and the new block has at least that many bytes.
        unsafe { move_block_on(self, [self.alloc_async(size, align, stream)?, ptr], size.min(usable), stream) }
    }

    /// Takes a block under the owner-stream contract of PyTorch and CuPy. `client` and `stream` together own it.
    ///
    /// It may be one that the same owner has just freed, with that owner's work still pending on any stream.
    ///
    /// # Safety
    /// As for `alloc_async`.
    unsafe fn alloc_owned(&self, size: usize, align: usize, stream: Stream, _client: Client) -> Result<NonNull<u8>> {
        // SAFETY: the caller's promise.
        clearing_of(&**self.provider()).and_then(|_| unsafe { self.alloc_async(size, align, stream) })
    }

    /// Returns a block to its owner, who may get it again at once. Anyone else gets it, or it is unmapped, only after
    /// all work that is now queued on any stream. The default waits for that work.
    ///
    /// # Safety
    /// As for `free`, except that work may be pending on any stream. The owner's stream must be ordered after all of
    /// that work before it next touches the memory.
    unsafe fn free_owned(&self, ptr: NonNull<u8>) -> Result<()> {
        if !clearing_of(&**self.provider())?.map_or(Ok(true), |clearing| clearing.synchronize())? {
            return Err(Error::unsupported("this pool cannot free during graph capture"));
        }
        // SAFETY: the caller's promise, and all work is done.
        unsafe { self.free(ptr) }
    }

    /// Keeps a block from reuse until the work now queued on `stream` is done.
    /// If the stream is attached, that includes work queued until the block is freed.
    ///
    /// # Safety
    /// As for `alloc_async`.
    unsafe fn record_use(&self, _ptr: NonNull<u8>, _stream: Stream) -> Result<()> {
        lacks()
    }

    /// Lets calls on `stream` skip the driver. The pool keeps `owner` until the matching `detach`. Calls nest.
    ///
    /// # Safety
    /// The stream is not capturing, and stays alive until it is detached or the pool is dropped. Every capture that it
    /// takes part in meanwhile lies between `begin_capture` and `end_capture`.
    unsafe fn attach(&self, _stream: Stream, _owner: Option<Keep>) -> Result<()> {
        Ok(())
    }

    /// Ends an `attach`. The stream may be destroyed afterwards, even with work pending.
    fn detach(&self, _stream: Stream) -> Result<()> {
        Ok(())
    }

    /// Announces a graph capture that is about to start on `stream`. Its blocks will belong to `scope`.
    ///
    /// # Safety
    /// The stream stays alive until `end_capture`, and no stream is destroyed while it is part of the capture.
    /// No work on the scope's blocks is queued on it between this call and the start of the capture.
    unsafe fn begin_capture(&self, _stream: Stream, _scope: &Scope) -> Result<()> {
        lacks()
    }

    /// Announces that the capture on `stream` has ended or was abandoned.
    fn end_capture(&self, _stream: Stream) -> Result<()> {
        lacks()
    }

    /// Keeps a block from reuse, even after it is freed, until the result is dropped.
    /// Each call on one block gives the same token, and the pool itself keeps it until the free.
    fn hold(&self, _ptr: NonNull<u8>) -> Result<Keep> {
        lacks()
    }

    /// While a block is lent to an inner pool, freeing it here is an error.
    #[doc(hidden)]
    fn set_lent(&self, _ptr: NonNull<u8>, _lent: bool) -> Result<()> {
        Ok(())
    }

    /// Forgets a block that is a whole chunk. The caller gives it back to the driver.
    ///
    /// # Safety
    /// The caller owns the block.
    #[doc(hidden)]
    unsafe fn disown(&self, _ptr: NonNull<u8>) -> Result<()> {
        lacks()
    }

    /// Like `alloc_async` under `reuse_on_stream`, but it gives nothing unless `stream` has freed a block of about this
    /// size that may still have work pending.
    ///
    /// # Safety
    /// As for `alloc_async`. The host waits for the stream before it touches the block.
    #[doc(hidden)]
    unsafe fn reuse(&self, _size: usize, _align: usize, _stream: Stream) -> Result<Option<NonNull<u8>>> {
        Ok(None)
    }

    /// The fast path of `alloc_owned` alone. It takes no memory from the provider, waits for no work and runs no handler.
    ///
    /// # Safety
    /// As for `alloc_owned`.
    #[doc(hidden)]
    unsafe fn take_owned(&self, _size: usize, _align: usize, _stream: Stream, _client: Client) -> Option<NonNull<u8>> {
        None
    }

    /// A built-in pool's inner figures, for the bindings.
    #[doc(hidden)]
    fn inside(&self) -> Option<&dyn Inside> {
        None
    }
}

impl std::fmt::Debug for dyn Pool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let info = self.provider().info();
        write!(f, "{} pool on {} {} memory", self.kind(), info.kind, info.memory)
    }
}
