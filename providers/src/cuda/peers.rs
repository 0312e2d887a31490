//! Which other devices use a provider's memory, and their access to its pages.
//!
//! The driver lets a device have only so many peers, so none gets access before there is a reason for it.

use super::api::{AccessDesc, Api, Handle, MemLocation, cu};
use super::known::Known;
use crate::device::no_such_device;
use crate::sharing::Mappings;
use crate::{Error, ErrorKind, Page, ProviderKind, Result, lock};
use std::collections::BTreeSet;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, Weak};

const READ_WRITE: u32 = 3;
/// The most peers that a device may have where there is no NVSwitch.
const MAX_PEERS: usize = 8;

/// Those of every provider of device memory.
static ALL: Mutex<Vec<Weak<Peers>>> = Mutex::new(Vec::new());

struct State {
    /// The devices whose work may use the memory, the provider's own among them.
    users: BTreeSet<i32>,
    /// The devices that have access to every mapped page.
    granted: Vec<i32>,
    /// Peers that get access as soon as the program has a context on them.
    candidates: Vec<i32>,
}

pub(super) struct Peers {
    api: &'static Api,
    device: i32,
    /// Held while new pages get access, and while pages are unmapped, so that a grant meets exactly the mapped ones.
    state: Mutex<State>,
    pub mappings: Mappings,
}

impl Peers {
    pub(super) fn new(api: &'static Api, device: i32) -> Arc<Self> {
        let state = State { users: [device].into(), granted: vec![device], candidates: Vec::new() };
        Arc::new(Self { api, device, state: state.into(), mappings: Mappings::default() })
    }

    /// From now on, a device that the program uses gets access unasked, unless that could use up the driver's limit.
    pub(super) fn welcome_devices_in_use(self: &Arc<Self>) -> Result<()> {
        let mut reaching = Vec::new();
        for peer in (0..self.api.device_count()?).filter(|&peer| peer != self.device) {
            reaching.extend(self.is_reached_by(peer)?.then_some(peer));
        }
        if reaching.len() <= MAX_PEERS {
            lock(&self.state).candidates = reaching;
        }
        let mut all = lock(&ALL);
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(self));
        all.iter().filter_map(Weak::upgrade).try_for_each(|peers| peers.admit_candidates(&mut lock(&peers.state)))
    }

    fn is_reached_by(&self, peer: i32) -> Result<bool> {
        let mut reaches = 0;
        // SAFETY: `reaches` is writable.
        unsafe { cu!(self.api, cuDeviceCanAccessPeer(&mut reaches, peer, self.device)) }.map(|()| reaches != 0)
    }

    /// A peer that the driver turns down is left out: nobody has asked for it yet.
    fn admit_candidates(&self, state: &mut State) -> Result<()> {
        for peer in state.candidates.clone() {
            if !Known::on(self.api, peer)?.is_empty() {
                state.candidates.retain(|&other| other != peer);
                state.users.insert(peer);
                let _ = self.grant(state, peer);
            }
        }
        Ok(())
    }

    fn set_access(&self, at: usize, len: usize, devices: &[i32]) -> Result<()> {
        let describe = |&device: &i32| AccessDesc { location: MemLocation::device(device), flags: READ_WRITE };
        let access: Vec<_> = devices.iter().map(describe).collect();
        // SAFETY: the driver checks the addresses, and reads as many entries as there are.
        unsafe { cu!(self.api, cuMemSetAccess(at as Handle, len, access.as_ptr(), access.len())) }
    }

    fn grant(&self, state: &mut State, peer: i32) -> Result<()> {
        if !state.granted.contains(&peer) {
            self.mappings.all().into_iter().try_for_each(|(at, page)| self.set_access(at, page.size, &[peer]))?;
            state.granted.push(peer);
        }
        Ok(())
    }

    /// Gives `peer` access to every page, now and later.
    pub(super) fn allow(&self, peer: u32) -> Result<()> {
        let count = self.api.device_count()?;
        let peer = i32::try_from(peer)
            .ok()
            .filter(|&peer| peer < count)
            .ok_or_else(|| no_such_device(ProviderKind::Cuda, peer, count as usize))?;
        let refused = || format!("device {peer} cannot have access to the memory of device {}", self.device);
        if peer != self.device && !self.is_reached_by(peer)? {
            return Err(Error::new(ErrorKind::Unsupported, refused() + ": they are not peers"));
        }
        let mut state = lock(&self.state);
        state.users.insert(peer);
        self.grant(&mut state, peer).map_err(|error| error.context(refused()))
    }

    /// Notes that a stream of `device` has used the memory. It needs no access if it only copies between contexts.
    pub(super) fn note_user(&self, device: i32) {
        if device != self.device && lock(&self.state).users.insert(device) {
            let _ = self.allow(device as u32);
        }
    }

    /// The devices whose work may use the memory. Chunks follow the program's own grants, so any candidate may.
    pub(super) fn in_use(&self) -> Vec<i32> {
        let state = lock(&self.state);
        state.users.iter().chain(&state.candidates).copied().collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Gives access to pages that have just been mapped.
    pub(super) fn open(&self, at: NonNull<u8>, pages: &[Page]) -> Result<()> {
        let (mut state, start, len) = (lock(&self.state), at.addr().get(), pages.iter().map(|page| page.size).sum());
        self.admit_candidates(&mut state)?;
        self.set_access(start, len, &state.granted).map(|()| self.mappings.insert(at, pages))
    }

    /// Runs the call that unmaps pages.
    pub(super) fn close(&self, at: NonNull<u8>, pages: &[Page], unmap: impl FnOnce() -> Result<()>) -> Result<()> {
        let _state = lock(&self.state);
        unmap().map(|()| self.mappings.remove(at, pages))
    }
}
