//! The slow paths of stream-ordered calls. Their callers promise that each stream is alive, and have resolved it.

use super::Shell;
use super::captures::Announced;
use super::ledger::Ledger;
use crate::source::pointer;
use crate::strategy::{Request, Strategy};
use crate::{Pool, Scope};
use std::ptr::NonNull;
use umpool_providers::{Error, Keep, Result, Stream, Streams};

/// Blocks up to this size are rounded to a power of two, and larger ones by no more than this or a quarter.
const MOST_ROUNDING: usize = 32 << 20;

impl<S: Strategy> Shell<S> {
    pub(super) fn streams(&self) -> Option<&dyn Streams> {
        self.provider().streams()
    }

    /// A handle that means this stream on any thread, unless it is the per-thread one.
    #[inline(always)]
    pub(super) fn resolve(&self, stream: Stream) -> Result<Stream> {
        if stream.is_legacy() { self.default_stream(stream) } else { Ok(stream) }
    }

    #[inline(never)]
    fn default_stream(&self, handle: Stream) -> Result<Stream> {
        // A forked child must not call the driver. Its call is about to be refused.
        let streams = self.streams().filter(|_| !self.strategy.source().is_forked());
        streams.map_or(Ok(handle), |streams| streams.resolve(handle))
    }

    fn warn_of_capture(&self) {
        let has_pages = self.strategy.ordered().is_some_and(|ordered| ordered.has_pages());
        if let Some(warning) = self.streams().filter(|_| has_pages).and_then(Streams::capture_warning) {
            log::warn!("{warning}");
        }
    }

    /// The scope of the capture that `stream` is part of, if any.
    pub(super) fn scope_of(&self, stream: Stream, streams: &dyn Streams) -> Result<Option<Scope>> {
        // SAFETY: the stream is alive.
        let Some(id) = unsafe { streams.capture(stream) }? else { return Ok(None) };
        let (is_new, scope) = self
            .with_ledger(|ledger| Ok((!ledger.captures.has_seen(id), ledger.captures.scope(id, stream, streams)?)))?;
        is_new.then(|| self.warn_of_capture());
        Ok(Some(scope))
    }

    /// Takes a block from the strategy, and lets `note` say in the ledger what its free must wait for.
    pub(super) fn alloc_entered(
        &self,
        may_wait: bool,
        request: Request,
        note: impl FnOnce(&mut Ledger, usize),
    ) -> Result<NonNull<u8>> {
        let block = self.insist(request, may_wait, |request| self.strategy.alloc(request))?;
        let address = block.addr().get();
        let entered = self.with_ledger(|ledger| ledger.enter(&*self.strategy, address).map(|()| note(ledger, address)));
        entered.map(|()| block).inspect_err(|_| drop(self.strategy.free(address)))
    }

    /// Takes a block that the ledger holds back for this stream's work alone. If those are a little too small, it
    /// takes a new one of a round size, which will suit later requests too.
    pub(super) fn retake(&self, request: Request, stream: Stream) -> Result<Option<NonNull<u8>>> {
        let Some(streams) = self.streams() else { return Ok(None) };
        let (found, is_outgrown) = self.with_ledger(|ledger| {
            let found = ledger.retake(request, stream, streams)?;
            Ok((found, found.is_none() && ledger.is_outgrown_by(request.size, stream)))
        })?;
        let most = request.size.next_power_of_two();
        let size = request.size.next_multiple_of(most.min(MOST_ROUNDING).max(most / 8));
        Ok(found.or_else(|| is_outgrown.then(|| self.strategy.alloc(Request { size, ..request }).ok())?).map(pointer))
    }

    #[inline(never)]
    pub(super) fn alloc_on(&self, size: usize, align: usize, stream: Stream) -> Result<NonNull<u8>> {
        let request = self.request(size, align)?;
        let Some(streams) = self.streams() else { return self.alloc(size, align) };
        match (self.strategy.ordered(), self.scope_of(stream, streams)?) {
            (Some(ordered), scope) => {
                self.insist(request, scope.is_none(), |request| ordered.alloc_on(request, stream, scope.as_ref(), None))
            }
            (None, None) if self.strategy.source().reuse_on_stream => {
                self.retake(request, stream)?.map_or_else(|| self.alloc(size, align), Ok)
            }
            (None, None) => self.alloc(size, align),
            (None, Some(scope)) => self.alloc_entered(false, request, |ledger, address| ledger.hold(address, &scope.0)),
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
            ledger.check_freeable(address)?;
            let ordered = self.strategy.ordered();
            let is_elder = ordered.zip(scope).is_some_and(|(ordered, scope)| ordered.is_elder(address, &scope, stream));
            if !(is_elder && ledger.wait_for_earlier_work(address, Some(stream))?) {
                ledger.wait_for(address, stream, streams)?;
            }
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
                if ledger.captures.is_announced_on(stream) || unsafe { streams.capture(stream) }?.is_some() {
                    return Err(Error::argument("a stream cannot be detached while it is capturing"));
                }
                ledger.finish_with(stream, streams)?;
                self.strategy.ordered().map_or(Ok(()), |ordered| ordered.detach(stream))?;
                Ok(ledger.attached.remove(&stream))
            }
        })?;
        Ok(())
    }

    pub(super) fn announce(&self, stream: Stream, scope: &Scope) -> Result<()> {
        self.check_caller()?;
        let (clearing, ordered) = (self.streams().and_then(Streams::clearing), self.strategy.ordered());
        // SAFETY: the stream is alive. This may wait for a clearing, so no lock is held yet.
        let mut gate = clearing.map(|clearing| unsafe { clearing.expect_capture(stream) }).transpose()?;
        self.with_ledger(|ledger| {
            if ledger.captures.is_announced_on(stream) {
                return Err(Error::argument("a capture is already announced on this stream"));
            }
            let has_elders = ordered.map_or(Ok(false), |ordered| ordered.begin_capture(stream, scope))?;
            // The per-thread handle will mean other streams to other threads of the capture.
            let earlier_work = match self.streams().filter(|_| has_elders && stream != Stream::PER_THREAD) {
                // SAFETY: the stream is alive, and is given an event only if it is not capturing.
                Some(streams) => unsafe {
                    streams.capture(stream).and_then(|id| id.is_none().then(|| streams.record(stream)).transpose())
                },
                None => Ok(None),
            };
            let undo = |_: &Error| ordered.into_iter().for_each(|ordered| ordered.end_capture(stream));
            let earlier_work = earlier_work.inspect_err(undo)?.map(Into::into);
            ledger.captures.begin(Announced { stream, scope: scope.clone(), earlier_work, _gate: gate.take() });
            Ok(())
        })
    }

    pub(super) fn conclude(&self, stream: Stream) -> Result<()> {
        self.with_ledger(|ledger| {
            ledger.captures.end(stream)?;
            self.strategy.ordered().into_iter().for_each(|ordered| ordered.end_capture(stream));
            Ok(())
        })
    }
}
