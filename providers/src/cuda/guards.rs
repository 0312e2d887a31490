//! Guards that keep a context retained, or current.

use super::api::{Api, Handle, created, cu};
use crate::Result;
use std::ptr::null_mut;

const CAPTURE_MODE_RELAXED: u32 = 2;

/// One reference to a device's primary context.
pub(super) struct Primary(&'static Api, i32, usize);

impl Primary {
    pub(super) fn retain(api: &'static Api, device: i32) -> Result<Self> {
        // SAFETY: `out` is writable.
        let retain = |out| unsafe { cu!(api, cuDevicePrimaryCtxRetain(out, device)) };
        Ok(Self(api, device, created("cuDevicePrimaryCtxRetain", retain)?.addr().get()))
    }

    pub(super) fn handle(&self) -> Handle {
        self.2 as Handle
    }
}

impl Drop for Primary {
    fn drop(&mut self) {
        // SAFETY: this value owns one reference. At process exit the driver may refuse, which is harmless.
        let _ = unsafe { cu!(self.0, cuDevicePrimaryCtxRelease(self.1)) };
    }
}

/// While this lives, the context is current, and this thread's calls cannot break a graph capture elsewhere.
pub(super) struct Entered {
    api: &'static Api,
    pushed: bool,
    capture_mode: u32,
}

impl Entered {
    pub(super) fn new(api: &'static Api, context: Handle) -> Result<Self> {
        let mut entered = Self { api, pushed: false, capture_mode: CAPTURE_MODE_RELAXED };
        let mut current = null_mut();
        // SAFETY: the outputs are writable, and callers hold the context alive.
        unsafe {
            cu!(api, cuCtxGetCurrent(&mut current))?;
            if current != context {
                cu!(api, cuCtxPushCurrent(context))?;
                entered.pushed = true;
            }
            cu!(api, cuThreadExchangeStreamCaptureMode(&mut entered.capture_mode))?;
        }
        Ok(entered)
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: each call undoes one that `new` made on this thread.
        unsafe {
            if self.capture_mode != CAPTURE_MODE_RELAXED {
                (self.api.cuThreadExchangeStreamCaptureMode)(&mut self.capture_mode);
            }
            if self.pushed {
                (self.api.cuCtxPopCurrent)(&mut null_mut());
            }
        }
    }
}
