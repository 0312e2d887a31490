//! A provider's CUDA context, and the one that gives a default stream its meaning.

use super::api::{Api, Handle, cu};
use super::guards::{Entered, Primary};
use super::known::Known;
use crate::device::no_such_device;
use crate::{DriverContext, ProviderKind, ProviderParams, Result, Stream, lock};
use std::{ptr::null_mut, sync::Arc, sync::Mutex};

pub(super) struct Context {
    pub api: &'static Api,
    pub device: i32,
    /// Events that are ready for another record.
    pub spare_events: Mutex<Vec<usize>>,
    pub known: Arc<Known>,
    native: DriverContext,
}

/// The calling thread's context and its device, or zeros.
pub fn current_cuda_context() -> Result<(usize, i32)> {
    let (api, mut context, mut device) = (Api::get()?, null_mut(), 0);
    // SAFETY: the outputs are writable.
    unsafe {
        cu!(api, cuCtxGetCurrent(&mut context))?;
        if !context.is_null() {
            cu!(api, cuCtxGetDevice(&mut device))?;
        }
    }
    Ok((context as usize, device))
}

impl Context {
    pub(super) fn open(params: &ProviderParams) -> Result<Arc<Self>> {
        let api = Api::get()?;
        let index = params.values.device;
        let count = if params.context.is_some() { 1 } else { api.device_count()? };
        if index >= count as u32 {
            return Err(no_such_device(ProviderKind::Cuda, index, count as usize));
        }
        let native = match &params.context {
            Some(given) => given.clone(),
            None => {
                let primary = Primary::retain(api, index as i32)?;
                // SAFETY: `primary` holds the reference that keeps the handle valid.
                unsafe { DriverContext::from_raw(ProviderKind::Cuda, primary.handle(), Some(Arc::new(primary))) }?
            }
        };
        // SAFETY: `native` holds the context alive.
        let known = unsafe { Known::of(api, native.as_raw()) }?;
        Ok(Arc::new(Self { api, device: known.device, spare_events: Mutex::default(), known, native }))
    }

    pub(super) fn handle(&self) -> Handle {
        self.native.as_raw()
    }

    pub(super) fn enter(&self) -> Result<Entered> {
        Entered::new(self.api, self.handle())
    }

    /// The calling thread's context, or this one if it has none.
    #[inline]
    pub(super) fn current(&self) -> Result<Handle> {
        self.of_thread().map(|current| if current.is_null() { self.handle() } else { current })
    }

    #[inline]
    fn of_thread(&self) -> Result<Handle> {
        let mut current = null_mut();
        // SAFETY: `current` is writable.
        unsafe { cu!(self.api, cuCtxGetCurrent(&mut current)) }.map(|()| current)
    }

    /// The context that gives a default stream's handle its meaning. Other streams know their own.
    pub(super) fn of_default(&self, stream: Stream) -> Result<Option<Handle>> {
        match stream.context() {
            Some(context) => Ok(Some(context as Handle)),
            None => (stream.as_raw() <= Stream::PER_THREAD.as_raw()).then(|| self.current()).transpose(),
        }
    }

    /// The driver's handle for a live stream, and a context in which it means that stream.
    pub(super) fn enter_for(&self, stream: Stream) -> Result<(Handle, Entered)> {
        let entered = Entered::new(self.api, self.of_default(stream)?.unwrap_or(self.handle()))?;
        Ok((if stream.context().is_some() { null_mut() } else { stream.as_raw() }, entered))
    }

    /// The same, for a quick call that needs a context only to give a default stream its meaning.
    #[inline]
    pub(super) fn enter_if_default(&self, stream: Stream) -> Result<(Handle, Option<Entered>)> {
        match stream.is_default() && (stream != Stream::PER_THREAD || self.of_thread()?.is_null()) {
            true => self.enter_for(stream).map(|(handle, entered)| (handle, Some(entered))),
            false => Ok((stream.as_raw(), None)),
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        for event in lock(&self.spare_events).drain(..) {
            // SAFETY: the list owns these events, and the context is still alive.
            let _ = unsafe { cu!(self.api, cuEventDestroy(event as Handle)) };
        }
    }
}
