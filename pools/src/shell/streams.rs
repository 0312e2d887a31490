//! The slow paths of stream-ordered calls. Their callers promise that each stream is alive.

use super::Shell;
use crate::strategy::Strategy;
use crate::{Pool, Scope};
use std::ptr::NonNull;
use umpool_providers::{Error, Keep, Result, Stream, Streams};

impl<S: Strategy> Shell<S> {
    pub(super) fn streams(&self) -> Option<&dyn Streams> {
        self.provider().streams()
    }

    /// The scope of the capture that `stream` is part of, if any.
    fn scope_of(&self, stream: Stream, streams: &dyn Streams) -> Result<Option<Scope>> {
        // SAFETY: the stream is alive.
        let capture = unsafe { streams.capture(stream) }?;
        capture.map(|id| self.with_ledger(|ledger| ledger.captures.scope(id, stream, streams))).transpose()
    }

    #[inline(never)]
    pub(super) fn alloc_on(&self, size: usize, align: usize, stream: Stream) -> Result<NonNull<u8>> {
        let request = self.request(size, align)?;
        let Some(streams) = self.streams() else { return self.alloc(size, align) };
        match (self.strategy.ordered(), self.scope_of(stream, streams)?) {
            (Some(ordered), scope) => {
                self.insist(size, scope.is_none(), || ordered.alloc_on(request, stream, scope.as_ref()))
            }
            (None, None) => self.alloc(size, align),
            (None, Some(scope)) => {
                let block = self.insist(size, false, || self.strategy.alloc(request))?;
                let address = block.addr().get();
                self.with_ledger(|ledger| {
                    ledger.enter(&*self.strategy, address).map(|()| ledger.hold(address, &scope.0, None))
                })
                .inspect_err(|_| drop(self.strategy.free(address)))?;
                Ok(block)
            }
        }
    }

    #[inline(never)]
    pub(super) fn free_on(&self, ptr: NonNull<u8>, stream: Stream) -> Result<()> {
        self.check_caller()?;
        // SAFETY: without streams no work is pending, and the caller promises the rest.
        let Some(streams) = self.streams() else { return unsafe { self.free(ptr) } };
        let (address, scope) = (ptr.addr().get(), self.scope_of(stream, streams)?);
        if self.strategy.ordered().map_or(Ok(false), |ordered| ordered.free_on(address, stream, scope.as_ref()))? {
            return Ok(());
        }
        self.with_ledger(|ledger| {
            ledger.enter(&*self.strategy, address)?;
            ledger.wait_for(address, stream, streams)?;
            ledger.free(address, Some(streams))
        })
    }

    pub(super) fn attach_stream(&self, stream: Stream, owner: Option<Keep>) -> Result<()> {
        // The per-thread handle is another stream on each thread, so it always takes the careful path.
        if self.streams().is_none() || stream == Stream::PER_THREAD {
            return Ok(());
        }
        self.with_ledger(|ledger| {
            if let Some(ordered) = self.strategy.ordered().filter(|_| !ledger.attached.contains_key(&stream)) {
                ordered.attach(stream)?;
            }
            ledger.attached.entry(stream).or_default().push(owner.clone());
            Ok(())
        })
    }

    pub(super) fn detach_stream(&self, stream: Stream) -> Result<()> {
        let Some(streams) = self.streams().filter(|_| stream != Stream::PER_THREAD) else { return Ok(()) };
        // The owner is dropped here, after the lock is released.
        let _owners = self.with_ledger(|ledger| match ledger.attached.get_mut(&stream) {
            None => Err(Error::argument("the stream is not attached")),
            Some(owners) if owners.len() > 1 => Ok(owners.pop().map(|owner| vec![owner])),
            Some(_) => {
                // SAFETY: an attached stream is alive.
                if unsafe { streams.capture(stream) }?.is_some() {
                    return Err(Error::argument("a stream cannot be detached while it is capturing"));
                }
                ledger.finish_with(stream, streams)?;
                self.strategy.ordered().map_or(Ok(()), |ordered| ordered.detach(stream))?;
                Ok(ledger.attached.remove(&stream))
            }
        })?;
        Ok(())
    }

    /// Begins a capture in `scope`, or ends one.
    pub(super) fn announce(&self, stream: Stream, scope: Option<&Scope>) -> Result<()> {
        self.with_ledger(|ledger| {
            let expect = |expected| self.strategy.ordered().map_or(Ok(()), |ordered| ordered.expect_captures(expected));
            match scope {
                Some(scope) => expect(true).and_then(|()| ledger.captures.begin(stream, scope)),
                None => ledger.captures.end(stream).and_then(|()| expect(ledger.captures.are_announced())),
            }
        })
    }

    /// Releases blocks that were freed on a bare stream while it captured, once their graph is gone.
    /// No event could be recorded for that stream's earlier work, so this waits for the whole device.
    pub(super) fn release_strays(&self) -> Result<()> {
        let Some(streams) = self.streams() else { return Ok(()) };
        let strays = self.with_ledger(|ledger| Ok(ledger.take_strays()))?;
        if strays.is_empty() {
            return Ok(());
        }
        let waited = streams.synchronize_all();
        self.with_ledger(|ledger| {
            ledger.return_strays(strays, waited.is_ok());
            waited
        })
    }
}
