//! The slow paths of the owner-stream contract.
//!
//! A strategy that follows stream order keeps each owner's memory apart itself. For any other, the ledger does.

use super::Shell;
use crate::source::pointer;
use crate::strategy::{Request, Strategy};
use crate::{Client, OwnerStreamReuse, Pool};
use std::ptr::NonNull;
use umpool_providers::{Clearing, MemoryKind, Result, Stream, Streams};

/// Memory that the host can touch is never reused before it is cleared, and managed memory never runs out. So such a
/// pool counts as full once its pending bytes pass both this and its live bytes.
const MOST_PENDING_BYTES: usize = 1 << 30;

impl<S: Strategy> Shell<S> {
    #[inline(never)]
    pub(super) fn alloc_for(&self, size: usize, align: usize, stream: Stream, client: Client) -> Result<NonNull<u8>> {
        let request = self.request(size, align)?;
        let (Some(streams), Some(clearing)) = (self.streams(), self.strategy.source().clearing()?) else {
            return self.alloc(size, align);
        };
        // The legacy stream never captures, but a question about it fails while a blocking stream does.
        let (handle, stream) = (stream, self.resolve(stream)?);
        let scope = if stream == handle { self.scope_of(stream, streams)? } else { None };
        match (self.strategy.ordered(), scope) {
            (Some(ordered), scope) => self.insist(request, scope.is_none(), |request| {
                ordered.alloc_on(request, stream, scope.as_ref(), Some(client))
            }),
            (None, Some(scope)) => self.alloc_entered(false, request, |ledger, address| {
                ledger.hold(address, &scope.0);
                ledger.require_clearing(address, None);
            }),
            (None, None) => self.alloc_by_ledger(request, (client, stream), streams, clearing),
        }
    }

    fn alloc_by_ledger(
        &self,
        request: Request,
        (client, stream): (Client, Stream),
        streams: &dyn Streams,
        clearing: &dyn Clearing,
    ) -> Result<NonNull<u8>> {
        let source = self.strategy.source();
        let is_on_device = source.info.memory == MemoryKind::Device;
        let (owner, reused, pending_bytes) = self.with_ledger(|ledger| {
            // The host does not wait in a stream's order, so memory that it can touch has no owner to go back to.
            let may_reuse = is_on_device && !ledger.captures.is_announced_on(stream);
            // SAFETY: the stream is alive, and neither is capturing nor is about to.
            let owner = may_reuse.then(|| unsafe { streams.identify(stream) }).transpose()?.map(|id| (client, id));
            let reused = owner.and_then(|owner| ledger.reuse(owner, request));
            if let Some(epoch) = ledger.last_parked().filter(|_| reused.is_none())
                && source.reuse != OwnerStreamReuse::WhenFull
            {
                source.epochs.cover(epoch, clearing)?;
            }
            Ok((owner, reused, ledger.pending().0))
        })?;
        if let Some(address) = reused {
            return Ok(pointer(address));
        }
        if !is_on_device && pending_bytes > MOST_PENDING_BYTES && 2 * pending_bytes > self.strategy.usage().live_bytes {
            self.clear()?;
        }
        self.alloc_entered(true, request, |ledger, address| ledger.require_clearing(address, owner))
    }

    #[inline(never)]
    pub(super) fn free_to_owner(&self, ptr: NonNull<u8>) -> Result<()> {
        self.check_caller()?;
        if self.strategy.source().clearing()?.is_none() {
            // SAFETY: without streams no work is pending, and the caller promises the rest.
            return unsafe { self.free(ptr) };
        }
        let address = ptr.addr().get();
        self.with_ledger(|ledger| {
            ledger.enter(&*self.strategy, address)?;
            ledger.check_freeable(address)?;
            match self.strategy.ordered().is_some_and(|ordered| ordered.is_owned(address)) {
                true => ledger.wait_for_earlier_work(address, None).map(drop)?,
                false => ledger.require_clearing(address, None),
            }
            ledger.free_to_owner(address)?;
            // The block is freed. What fails here is tried again by the next call.
            let _ = ledger.poll(self.strategy.source());
            Ok(())
        })
    }
}
