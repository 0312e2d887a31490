//! What differs between pool kinds. `Shell` adds all that they share.

use crate::inside::{Holding, Stranded};
use crate::limit::MAX_SIZE;
use crate::source::Source;
use crate::{Block, Client, PoolKind, Scope, Stats};
use std::num::NonZeroUsize;
use umpool_providers::{Error, Result, Stream};

/// A checked request: the size is at least 1, and the alignment at least the provider's.
#[derive(Clone, Copy)]
pub struct Request {
    pub(crate) size: usize,
    pub(crate) align: usize,
    /// Whether all else has failed, so that host pages may back it.
    pub(crate) may_overflow: bool,
}

impl Request {
    #[inline]
    pub(crate) fn new(size: usize, align: usize, source: &Source) -> Result<Self> {
        if align != 0 && !align.is_power_of_two() {
            return Err(Error::argument("the alignment must be a power of two, or 0"));
        }
        if size > MAX_SIZE || align > MAX_SIZE {
            return Err(Error::too_large());
        }
        Ok(Self { size: size.max(1), align: align.max(source.info.alignment), may_overflow: false })
    }

    /// The offset of the last byte once the size is rounded up to the alignment.
    #[inline]
    pub(crate) fn last_byte(self) -> usize {
        (self.size - 1) | (self.align - 1)
    }
}

/// `Request::last_byte` for unchecked arguments. Size 0 gives a huge result, and a bad alignment none.
#[inline(always)]
pub(crate) fn last_byte(size: usize, align: usize, least_mask: usize) -> Option<usize> {
    let mask = align.saturating_sub(1);
    (align & mask == 0).then_some(size.wrapping_sub(1) | mask | least_mask)
}

/// The figures that an out-of-memory error needs, which must be had without allocating.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub(crate) live_bytes: usize,
    pub(crate) live_blocks: usize,
    pub(crate) largest_free_bytes: usize,
}

/// Placement of blocks.
///
/// A live block can be *marked*. It then counts as live, but every free of it fails, which sends the shell to its
/// ledger. So recorded uses, holds and delayed frees cost the fast paths nothing.
pub trait Strategy: Send + Sync + 'static {
    const KIND: PoolKind;
    /// Up to this size, its own rounding is all the room that a growing block needs.
    const ROUNDS_UP_TO: usize = 0;

    fn source(&self) -> &Source;

    /// Whether the calling thread holds one of its locks, as it does when a provider calls back.
    fn is_locked_by_caller(&self) -> bool;

    /// The fast path of `alloc`. It sees unchecked arguments. It must refuse in a forked child that cannot use it, and
    /// if it needs a lock that the caller holds.
    #[inline(always)]
    fn take(&self, _size: usize, _align: usize) -> Option<NonZeroUsize> {
        None
    }

    /// The fast path of `free`, on the same terms.
    #[inline(always)]
    fn put(&self, _address: usize) -> bool {
        false
    }

    /// The fast path of `alloc_async`.
    #[inline(always)]
    fn take_on(&self, _size: usize, _align: usize, _stream: Stream) -> Option<NonZeroUsize> {
        None
    }

    /// The fast path of `free_async`.
    #[inline(always)]
    fn put_on(&self, _address: usize, _stream: Stream) -> bool {
        false
    }

    /// The fast path of `alloc_owned`.
    #[inline(always)]
    fn take_owned(&self, _size: usize, _align: usize, _stream: Stream, _client: Client) -> Option<NonZeroUsize> {
        None
    }

    /// The fast path of `free_owned`.
    #[inline(always)]
    fn put_owned(&self, _address: usize) -> bool {
        false
    }

    fn alloc(&self, request: Request) -> Result<usize>;

    /// Like `alloc`, and says whether the block is known to be all zeros.
    #[inline]
    fn alloc_noting_zeros(&self, request: Request) -> Result<(usize, bool)> {
        self.alloc(request).map(|address| (address, false))
    }

    fn free(&self, address: usize) -> Result<()>;

    /// The size of the unmarked block that starts here, if it can tell without a lock.
    #[inline]
    fn usable(&self, _address: usize) -> Option<usize> {
        None
    }

    /// Resizes an unmarked block without copying it, if it can, and gives its address. The old one is aligned as asked.
    fn resize(&self, _address: usize, _request: Request) -> Result<Option<usize>> {
        Ok(None)
    }

    /// As in `Pool`.
    fn disown(&self, _address: usize) -> Result<()> {
        Err(Error::unsupported("this pool's blocks are not whole chunks"))
    }

    /// Marks an unmarked block or the reverse, and gives its size.
    fn mark(&self, address: usize, marked: bool) -> Result<usize>;

    fn block_at(&self, address: usize) -> Option<Block>;

    fn blocks(&self) -> Vec<Block>;

    /// Gives back cached memory that has no pending work, until `keep` bytes are held.
    fn release(&self, keep: usize) -> Result<()>;

    /// The same for another pool's sake, even where that makes its own chunks less useful.
    fn give_way(&self, keep: usize) -> Result<()> {
        self.release(keep)
    }

    fn usage(&self) -> Usage;

    fn describe(&self, _stats: &mut Stats) {}

    fn reset_peaks(&self) {}

    /// This and the next two are as in [`Inside`](crate::inside::Inside).
    fn holdings(&self) -> Vec<Holding> {
        self.source().chunks()
    }

    fn pieces(&self, _address: usize) -> Vec<Block> {
        Vec::new()
    }

    fn stranded(&self) -> Option<[Stranded; 2]> {
        None
    }

    /// Whether the address is one that it has reserved for pages.
    fn reserves(&self, _address: usize) -> bool {
        false
    }

    /// Runs in place of `drop` where nothing may be released, as in a forked child.
    fn abandon(&self) {}

    fn ordered(&self) -> Option<&dyn Ordered> {
        None
    }

    fn paged(&self) -> Option<&dyn Paged> {
        None
    }
}

/// A strategy whose memory is pages under addresses of its own. The shell lets one thread at a time sleep, wake or move.
pub trait Paged {
    /// The source counts as asleep already. After an error it does not, unless that says so.
    ///
    /// # Safety
    /// All work is done, and nothing uses the memory until a wake.
    unsafe fn sleep(&self, keeps_contents: bool) -> Result<()>;

    /// For a pool that is asleep: gives up the pages that a failure has left it with.
    fn drop_pages(&self) -> Result<()>;

    fn wake(&self) -> Result<()>;

    /// What a wake needs.
    fn sleeping_bytes(&self) -> usize;

    /// Gives back free host pages and, if asked, the memory that is kept for the next sleep.
    fn release_host_memory(&self, copy_too: bool) -> Result<()>;

    /// Replaces host pages by the device's, as far as there is room.
    ///
    /// # Safety
    /// All work is done, and nothing uses those pages meanwhile.
    unsafe fn move_back(&self) -> Result<()>;

    fn is_on_host(&self, block: Block) -> bool;

    fn alloc_reserved(&self, request: Request, most: usize) -> Result<usize>;

    fn resize_reserved(&self, address: usize, request: Request) -> Result<()>;

    fn is_reserved(&self, address: usize) -> bool;
}

/// A strategy that follows stream order itself. Every stream given to it is alive.
pub trait Ordered {
    /// `scope` is given exactly when the stream is capturing, and `client` under the owner-stream contract.
    fn alloc_on(
        &self,
        request: Request,
        stream: Stream,
        scope: Option<&Scope>,
        client: Option<Client>,
    ) -> Result<usize>;

    /// Whether any free of this marked block keeps it with its owner until it is cleared.
    fn is_owned(&self, address: usize) -> bool;

    /// Whether this marked block is from an earlier capture in `scope`, and would be reused on `stream` alone.
    fn is_elder(&self, address: usize, scope: &Scope, stream: Stream) -> bool;

    /// `false` leaves the block as it was, for the shell to hold back or refuse.
    fn free_on(&self, address: usize, stream: Stream, scope: Option<&Scope>) -> Result<bool>;

    /// `Strategy::resize` in the order of a stream that is not capturing.
    fn resize_on(&self, address: usize, request: Request, stream: Stream) -> Result<Option<usize>>;

    /// Whether a block can span several of the driver's allocations.
    fn has_pages(&self) -> bool;

    fn attach(&self, stream: Stream) -> Result<()>;

    fn detach(&self, stream: Stream) -> Result<()>;

    /// Until `end_capture`, no fast path allocates, and no attached stream is touched, nor this one outside the
    /// capture. Says whether the scope has live blocks, which from now on are elders.
    fn begin_capture(&self, stream: Stream, scope: &Scope) -> Result<bool>;

    fn end_capture(&self, stream: Stream);

    /// Waits for the work on stream-ordered frees, with no lock held, and stamps the memory of scopes that are gone.
    fn wait_for_work(&self) -> Result<()>;
}
