//! What a caller promises at a free, and who the caller is.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use umpool_providers::{Clearing, Error, Provider, Result, choices};

choices! {
    /// What the caller of `alloc_async` and `free_async` promises.
    pub enum Contract {
        /// All use of a block is ordered before its free, on the freeing stream. This is CUDA's rule.
        StreamOrdered = "stream_ordered",
        /// Only what `free_owned` asks for, with all such callers as one client. This is PyTorch's and CuPy's rule.
        OwnerStream = "owner_stream",
    }
}

choices! {
    /// When memory that was freed under the owner-stream contract can go to another owner.
    pub enum OwnerStreamReuse {
        /// After a wait on the host for every stream, which comes only in a trim or instead of failing.
        WhenFull = "when_full",
        /// Also once an event shows that the work is done. Recording it spoils any capture that is not announced.
        WhenDone = "when_done",
        /// Also behind a wait for that event on the device, which deadlocks a kernel that waits for later work.
        Wait = "wait",
    }
}

/// One user of the owner-stream contract, such as a framework. A client and a stream together own a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct Client(u64);

impl Client {
    /// Stands for the callers of `alloc_async` under [`Contract::OwnerStream`].
    pub(crate) const CONFIGURED: Self = Self(0);

    /// A client that differs from every other. It can use any number of pools.
    pub fn new() -> Self {
        static LAST: AtomicU64 = AtomicU64::new(0);
        Self(LAST.fetch_add(1, Relaxed) + 1)
    }
}

impl Default for Client {
    fn default() -> Self {
        Self::new()
    }
}

/// `None` for a provider without streams, whose memory has no work to wait for.
pub(crate) fn clearing_of(provider: &dyn Provider) -> Result<Option<&dyn Clearing>> {
    let lacks = || Error::unsupported("the owner-stream contract needs a provider that can wait for all its streams");
    provider.streams().map(|streams| streams.clearing().ok_or_else(lacks)).transpose()
}
