//! Every context that the process has shown to a provider. Any of them may be destroyed between two calls.
//!
//! A green context counts as its device's primary one, whose events and waits cover it.

use super::api::{Api, CONTEXT_IS_DESTROYED, Handle, STREAM_NON_BLOCKING, created, cu};
use super::guards::{Entered, Primary};
use crate::gate::CaptureGate;
use crate::{Result, lock};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

pub(super) struct Known {
    pub device: i32,
    pub gate: Arc<CaptureGate>,
    api: &'static Api,
    handle: usize,
    /// Unlike its handle, no other context ever has this.
    id: u64,
}

/// By the id of each context, green or not.
static KNOWN: Mutex<Vec<(u64, Arc<Known>)>> = Mutex::new(Vec::new());

/// # Safety
/// The handle is, or once was, that of a context.
pub(super) unsafe fn id_of(api: &Api, context: Handle) -> Result<u64> {
    let mut id = 0;
    // SAFETY: `id` is writable, and the driver answers for a destroyed context with an error.
    unsafe { cu!(api, cuCtxGetId(context, &mut id)) }.map(|()| id)
}

/// Asks about a new stream, since a question about the default one would spoil a capture on a blocking stream.
fn current_is_green(api: &Api) -> Result<bool> {
    let Some(ask) = api.cuStreamGetGreenCtx else { return Ok(false) };
    let mut green = null_mut();
    // SAFETY: the outputs are writable, and the stream is ours.
    unsafe {
        let stream =
            created("cuStreamCreate", |out| cu!(api, cuStreamCreate(out, STREAM_NON_BLOCKING)))?.as_ptr().cast();
        let asked = api.call("cuStreamGetGreenCtx", || ask(stream, &mut green));
        asked.and(cu!(api, cuStreamDestroy(stream))).map(|()| !green.is_null())
    }
}

impl Known {
    /// # Safety
    /// The context is alive.
    pub(super) unsafe fn of(api: &'static Api, context: Handle) -> Result<Arc<Self>> {
        // SAFETY: the caller's promise.
        let id = unsafe { id_of(api, context) }?;
        let find = |all: &[(u64, Arc<Self>)]| all.iter().find(|known| known.0 == id).map(|known| known.1.clone());
        if let Some(known) = find(&lock(&KNOWN)) {
            return Ok(known);
        }
        let (mut device, _entered) = (0, Entered::new(api, context)?);
        // SAFETY: a context is current and `device` is writable.
        unsafe { cu!(api, cuCtxGetDevice(&mut device)) }?;
        let primary = if current_is_green(api)? { Self::primary(api, device)? } else { None };
        let new = primary
            .unwrap_or_else(|| Arc::new(Self { device, gate: Arc::default(), api, handle: context as usize, id }));
        let mut all = lock(&KNOWN);
        all.retain(|(_, known)| known.is_alive().unwrap_or(true));
        Ok(find(&all).unwrap_or_else(|| {
            all.push((id, new.clone()));
            new
        }))
    }

    /// The device's primary context, if the program has started it.
    fn primary(api: &'static Api, device: i32) -> Result<Option<Arc<Self>>> {
        let (mut flags, mut is_active) = (0, 0);
        // SAFETY: the outputs are writable.
        unsafe { cu!(api, cuDevicePrimaryCtxGetState(device, &mut flags, &mut is_active)) }?;
        let retained = (is_active != 0).then(|| Primary::retain(api, device)).transpose()?;
        // SAFETY: the context is retained.
        retained.map(|primary| unsafe { Self::of(api, primary.handle()) }).transpose()
    }

    /// The contexts that are alive on a device.
    pub(super) fn on(api: &'static Api, device: i32) -> Result<Vec<Arc<Self>>> {
        Self::primary(api, device)?;
        let is_wanted = |(id, known): &&(u64, Arc<Self>)| known.device == device && known.id == *id;
        let mut alive = Vec::new();
        for (_, known) in lock(&KNOWN).iter().filter(is_wanted) {
            alive.extend(known.is_alive()?.then(|| known.clone()));
        }
        Ok(alive)
    }

    /// Destroying a context ends its work, and takes its events with it: the driver crashes if they are used.
    pub(super) fn is_alive(&self) -> Result<bool> {
        // SAFETY: the handle was a context's.
        match unsafe { id_of(self.api, self.handle()) } {
            Err(error) if error.native_code().is_some_and(|code| CONTEXT_IS_DESTROYED.contains(&code)) => Ok(false),
            id => Ok(id? == self.id),
        }
    }

    pub(super) fn handle(&self) -> Handle {
        self.handle as Handle
    }

    /// Enters the context, unless it is destroyed.
    pub(super) fn enter(&self) -> Result<Option<Entered>> {
        self.is_alive()?.then(|| Entered::new(self.api, self.handle())).transpose()
    }
}
