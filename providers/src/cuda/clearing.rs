//! Waiting for every context that can reach a provider's memory.

use super::Cuda;
use super::api::{CAPTURE_IMPLICIT, cu};
use super::events::CudaEvent;
use super::guards::Entered;
use super::known::Known;
use crate::gate::Pass;
use crate::{Clearing, Event, Keep, MemoryKind, Result, Stream};
use std::{ptr::null_mut, sync::Arc};

/// A context that no announced capture can start in.
type Guarded = (Arc<Known>, Pass);

/// One event for each context.
struct Events(Vec<CudaEvent>);

impl Event for Events {
    fn is_done(&self) -> Result<bool> {
        self.0.iter().try_fold(true, |all, event| Ok(all && event.is_done()?))
    }

    fn synchronize(&self) -> Result<()> {
        self.0.iter().try_for_each(Event::synchronize)
    }

    unsafe fn order_before(&self, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.0.iter().try_for_each(|event| unsafe { event.order_before(stream) })
    }
}

impl Cuda {
    /// The contexts that can reach the memory; `None` if one has a capture.
    fn enter_gates(&self) -> Result<Option<Vec<Guarded>>> {
        let api = self.context.api;
        let devices = match self.info.memory {
            MemoryKind::Device => self.peers.in_use(),
            _ => (0..api.device_count()?).collect(),
        };
        let mut entered = Vec::new();
        for device in devices {
            for known in Known::on(api, device)? {
                let Some(pass) = known.gate.enter_clearing() else { return Ok(None) };
                let (mut status, _entered) = (0, Entered::new(api, known.handle())?);
                // This harmless question finds one kind of capture that nobody announced: that of a blocking stream.
                // SAFETY: a context is current and `status` is writable.
                match unsafe { cu!(api, cuStreamIsCapturing(null_mut(), &mut status)) } {
                    Err(error) if error.native_code() == Some(CAPTURE_IMPLICIT) => return Ok(None),
                    asked => asked?,
                }
                entered.push((known, pass));
            }
        }
        Ok(Some(entered))
    }
}

// SAFETY: a context's wait and its event cover all its streams, and those of its green contexts.
unsafe impl Clearing for Cuda {
    fn synchronize(&self) -> Result<bool> {
        let Some(contexts) = self.enter_gates()? else { return Ok(false) };
        for (known, _pass) in contexts {
            // SAFETY: a context is current.
            known.enter()?.map_or(Ok(()), |_entered| unsafe { cu!(self.context.api, cuCtxSynchronize()) })?;
        }
        Ok(true)
    }

    fn record(&self) -> Result<Option<Box<dyn Event>>> {
        let api = self.context.api;
        let Some(record) = api.cuCtxRecordEvent else { return Ok(None) };
        let Some(contexts) = self.enter_gates()? else { return Ok(None) };
        let mark = |(known, _pass): Guarded| {
            let (context, _entered) = (known.handle(), Entered::new(api, known.handle())?);
            let event = CudaEvent::new(&self.context, known)?;
            // SAFETY: the context is alive, and the event is its own.
            api.call("cuCtxRecordEvent", || unsafe { record(context, event.handle()) }).map(|()| event)
        };
        Ok(Some(Box::new(Events(contexts.into_iter().map(mark).collect::<Result<_>>()?))))
    }

    unsafe fn expect_capture(&self, stream: Stream) -> Result<Keep> {
        // SAFETY: the caller's promise.
        Ok(Arc::new(unsafe { self.meet(stream) }?.gate.enter_capture()))
    }
}
