//! Devices, and their primary, other and green contexts.

use crate::*;
use std::cell::RefCell;
use std::collections::HashMap;

pub const DEVICE_BYTES: usize = 16 << 30;
const ATTRIBUTES: [u32; 3] = [83, 89, 102]; // managed memory, concurrent access to it, and pages

thread_local!(static STACK: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) });

struct Context {
    device: i32,
    /// For a green context, its primary one.
    parent: Option<Handle>,
    is_destroyed: bool,
}

pub struct Contexts {
    devices: i32,
    peer_group: i32,
    all: HashMap<Handle, Context>,
    /// For each device whose primary context is active, that and its count of references.
    primaries: HashMap<i32, (Handle, u32)>,
}

impl Default for Contexts {
    fn default() -> Self {
        let number = |name| std::env::var(name).ok().and_then(|text| text.parse().ok()).unwrap_or(1i32).clamp(1, 16);
        let (devices, peer_group) = (number("FAKE_CUDA_DEVICES"), number("FAKE_CUDA_PEERS"));
        Self { devices, peer_group, all: HashMap::new(), primaries: HashMap::new() }
    }
}

impl Contexts {
    pub fn check_device(&self, device: i32) -> Result {
        if (0..self.devices).contains(&device) { Ok(()) } else { Err(INVALID_DEVICE) }
    }

    pub fn are_peers(&self, a: i32, b: i32) -> bool {
        a != b && a / self.peer_group == b / self.peer_group
    }

    fn get(&self, context: Handle) -> Result<&Context> {
        let found = self.all.get(&context).ok_or(INVALID_CONTEXT)?;
        if found.is_destroyed { Err(CONTEXT_IS_DESTROYED) } else { Ok(found) }
    }

    pub fn device_of(&self, context: Handle) -> Result<i32> {
        self.get(context).map(|found| found.device)
    }

    /// The primary context for a green one, and otherwise the context itself.
    pub fn family_of(&self, context: Handle) -> Handle {
        self.all.get(&context).and_then(|found| found.parent).unwrap_or(context)
    }

    /// Whether a wait for `context` covers the streams of `other`.
    pub fn covers(&self, context: Handle, other: Handle) -> bool {
        context == other || context == self.family_of(other)
    }

    pub fn current(&self) -> Result<Handle> {
        let context = STACK.with_borrow(|stack| stack.last().copied()).ok_or(INVALID_CONTEXT)?;
        self.get(context).map(|_| context)
    }
}

impl Driver {
    fn create_context(&mut self, device: i32, parent: Option<Handle>) -> Result<Handle> {
        self.contexts.check_device(device)?;
        let handle = self.new_handle();
        self.contexts.all.insert(handle, Context { device, parent, is_destroyed: false });
        Ok(handle)
    }

    /// The real driver keeps no trace of a green context, so its handle must never be used again.
    fn check_context(&mut self, context: Handle) -> Result {
        match self.contexts.all.get(&context) {
            Some(Context { parent: Some(_), is_destroyed: true, .. }) => {
                Err(self.violation("a destroyed green context is used".into(), INVALID_CONTEXT))
            }
            _ => self.contexts.get(context).map(drop),
        }
    }

    /// Only a green context goes without waiting for its work.
    fn destroy_context(&mut self, context: Handle) -> Result {
        if self.contexts.get(context)?.parent.is_none() {
            self.finish_context(context);
            self.memory.remove_chunks_of(context);
        }
        self.contexts.all.entry(context).and_modify(|found| found.is_destroyed = true);
        Ok(())
    }
}

calls! {
    fn cuInit(_driver, _flags: u32) {
        Ok(())
    }

    fn cuDeviceGetCount(driver, out: Out<'_, i32>) {
        put(out, driver.contexts.devices)
    }

    fn cuDeviceGet(driver, out: Out<'_, i32>, device: i32) {
        driver.contexts.check_device(device).and_then(|()| put(out, device))
    }

    fn cuDeviceGetName(driver, out: Out<'_, [u8; 5]>, _room: i32, device: i32) {
        driver.contexts.check_device(device).and_then(|()| put(out, *b"Fake\0"))
    }

    fn cuDeviceTotalMem_v2(driver, out: Out<'_, usize>, device: i32) {
        driver.contexts.check_device(device).and_then(|()| put(out, DEVICE_BYTES))
    }

    fn cuDeviceGetAttribute(driver, out: Out<'_, i32>, attribute: u32, device: i32) {
        driver.contexts.check_device(device).and_then(|()| put(out, ATTRIBUTES.contains(&attribute).into()))
    }

    fn cuDeviceCanAccessPeer(driver, out: Out<'_, i32>, device: i32, peer: i32) {
        driver.contexts.check_device(device).and(driver.contexts.check_device(peer))?;
        put(out, driver.contexts.are_peers(device, peer).into())
    }

    fn cuDevicePrimaryCtxRetain(driver, out: Out<'_, Handle>, device: i32) {
        let (handle, count) = match driver.contexts.primaries.get(&device) {
            Some(&active) => active,
            None => (driver.create_context(device, None)?, 0),
        };
        driver.contexts.primaries.insert(device, (handle, count + 1));
        put(out, handle)
    }

    fn cuDevicePrimaryCtxRelease_v2(driver, device: i32) {
        match driver.contexts.primaries.remove(&device).ok_or(INVALID_CONTEXT)? {
            (handle, 1) => driver.destroy_context(handle),
            (handle, count) => {
                driver.contexts.primaries.insert(device, (handle, count - 1));
                Ok(())
            }
        }
    }

    fn cuDevicePrimaryCtxReset_v2(driver, device: i32) {
        driver.contexts.primaries.remove(&device).map_or(Ok(()), |(handle, _)| driver.destroy_context(handle))
    }

    fn cuDevicePrimaryCtxGetState(driver, device: i32, flags: Out<'_, u32>, is_active: Out<'_, i32>) {
        driver.contexts.check_device(device)?;
        put(flags, 0).and(put(is_active, driver.contexts.primaries.contains_key(&device).into()))
    }

    fn cuCtxCreate_v2(driver, out: Out<'_, Handle>, _flags: u32, device: i32) {
        let context = driver.create_context(device, None)?;
        STACK.with_borrow_mut(|stack| stack.push(context));
        put(out, context)
    }

    fn fakeGreenCtxCreate(driver, out: Out<'_, Handle>, device: i32) {
        let (primary, _) = *driver.contexts.primaries.get(&device).ok_or(INVALID_CONTEXT)?;
        put(out, driver.create_context(device, Some(primary))?)
    }

    fn cuCtxDestroy_v2(driver, context: Handle) {
        STACK.with_borrow_mut(|stack| stack.pop_if(|top| *top == context));
        driver.destroy_context(context)
    }

    fn cuCtxGetId(driver, context: Handle, out: Out<'_, u64>) {
        driver.check_context(context).and_then(|()| put(out, context as u64))
    }

    fn cuCtxGetCurrent(_driver, out: Out<'_, Handle>) {
        put(out, STACK.with_borrow(|stack| stack.last().copied().unwrap_or(0)))
    }

    fn cuCtxSetCurrent(driver, context: Handle) {
        (context != 0).then(|| driver.check_context(context)).transpose()?;
        STACK.with_borrow_mut(|stack| {
            stack.pop();
            stack.extend((context != 0).then_some(context));
        });
        Ok(())
    }

    fn cuCtxPushCurrent_v2(driver, context: Handle) {
        driver.check_context(context).map(|()| STACK.with_borrow_mut(|stack| stack.push(context)))
    }

    fn cuCtxPopCurrent_v2(_driver, out: Out<'_, Handle>) {
        let context = STACK.with_borrow_mut(Vec::pop).ok_or(INVALID_CONTEXT)?;
        put(out, context).or(Ok(()))
    }

    fn cuCtxGetDevice(driver, out: Out<'_, i32>) {
        put(out, driver.contexts.device_of(driver.contexts.current()?)?)
    }
}
