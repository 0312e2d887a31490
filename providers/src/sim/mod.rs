//! A simulated device of any size, with pages, streams that finish when told, and faults on demand.
//!
//! Its addresses fault when touched, so it replays an 80 GiB trace on a laptop and catches a pool that writes to its
//! blocks. It also notes each call that a real driver would punish; see [`Sim::violations`].

mod addresses;
mod clearing;
mod pages;
mod streams;
mod timeline;

use crate::gate::CaptureGate;
use crate::params::Values;
use crate::{Access, Error, ErrorKind, MemoryKind, Pages, Provider, ProviderInfo, Result, Stream, Streams, lock, sys};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::{any::Any, ops::Range, ptr::NonNull};
pub use timeline::{Graph, Work};

/// The native code of an injected fault that is not a lack of memory.
pub const FAULT_CODE: i32 = 999;

/// The controls of a `sim` provider.
///
/// ```
/// # use umpool_providers::{ErrorKind, ProviderKind, ProviderParams, sim::Sim};
/// let provider = ProviderParams::new(ProviderKind::Sim).build()?;
/// Sim::of(&*provider).unwrap().fail_call(0, ErrorKind::OutOfMemory);
/// assert!(provider.alloc(4096, 256).is_err());
/// assert!(provider.alloc(4096, 256).is_ok());
/// # Ok::<(), umpool_providers::Error>(())
/// ```
pub struct Sim {
    info: ProviderInfo,
    state: Arc<Mutex<State>>,
    gate: Arc<CaptureGate>,
}

/// What a simulated device has out, and what it has been asked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Bytes in chunks and pages.
    pub used_bytes: usize,
    /// Bytes in host pages.
    pub host_bytes: usize,
    /// Bytes of reserved addresses.
    pub reserved_bytes: usize,
    /// Events that have not been dropped.
    pub events: usize,
    /// Calls of any kind so far.
    pub calls: u64,
    /// Pages mapped so far, counting each address of a page.
    pub page_maps: u64,
    /// Device-side waits so far.
    pub waits: u64,
    /// Times that the host has waited, for an event or for the whole device.
    pub host_waits: u64,
    /// Events recorded for the whole device.
    pub context_events: u64,
}

#[derive(Default)]
struct State {
    usage: Usage,
    fault: Option<(u64, ErrorKind)>,
    refusing: bool,
    /// What a real driver would have added to the live chunks, if that counts against the capacity.
    rounding: Option<usize>,
    violations: Vec<String>,
    /// Chunks and mapped pages: address to physical range.
    mappings: BTreeMap<usize, Range<u64>>,
    /// Address to size.
    chunks: HashMap<usize, usize>,
    addresses: addresses::Addresses,
    /// Address to size.
    reservations: HashMap<usize, usize>,
    /// Live pages: physical start to number of mappings.
    pages: HashMap<u64, usize>,
    host_pages: HashSet<u64>,
    physical_end: u64,
    /// To, from and length, while someone is listening.
    copies: Option<Vec<[usize; 3]>>,
    timeline: timeline::Timeline,
}

/// What CUDA adds to a chunk: small ones share pages, and the rest get whole ones.
fn rounding(size: usize) -> usize {
    size.next_multiple_of(if size <= 1 << 20 { 512 } else { crate::sys::HUGE_PAGE }) - size
}

impl State {
    /// Counts a call, and fails it if it is the chosen one.
    fn enter(&mut self, call: &'static str) -> Result<()> {
        self.usage.calls += 1;
        match self.fault.take_if(|(at, _)| *at == self.usage.calls) {
            Some((_, ErrorKind::OutOfMemory)) => Err(full(call)),
            Some((_, kind)) => Err(Error::native(kind, call, FAULT_CODE, "SIM_ERROR_INJECTED")),
            None => Ok(()),
        }
    }

    fn violation(&mut self, text: String) -> Error {
        self.violations.push(text.clone());
        Error::new(ErrorKind::Native, text)
    }

    fn physical(&self, mut at: usize, len: usize) -> Option<Vec<Range<u64>>> {
        let (end, mut ranges) = (at.checked_add(len)?, Vec::<Range<u64>>::new());
        while at < end {
            let (&base, backing) = self.mappings.range(..=at).next_back()?;
            let start = Some(backing.start + (at - base) as u64).filter(|start| backing.contains(start))?;
            let len = (backing.end - start).min((end - at) as u64);
            ranges.push(start..start + len);
            at += len as usize;
        }
        Some(ranges)
    }

    fn require_unused(&mut self, range: Range<usize>) -> Result<()> {
        if self.timeline.uses_addresses(&range) {
            return Err(self.violation(format!("{range:#x?} is released under pending work")));
        }
        Ok(())
    }

    fn take_physical(&mut self, call: &'static str, size: usize, capacity: Option<usize>) -> Result<Range<u64>> {
        if self.refusing || Some((self.usage.used_bytes + self.rounding.unwrap_or(0)).saturating_add(size)) > capacity {
            return Err(full(call));
        }
        self.usage.used_bytes += size;
        Ok(self.new_physical(size))
    }

    fn new_physical(&mut self, size: usize) -> Range<u64> {
        self.physical_end += size as u64;
        self.physical_end - size as u64..self.physical_end
    }

    /// Notes a copy. A side that lies in a reservation must be mapped.
    fn copy(&mut self, sides: [usize; 2], len: usize) -> Result<()> {
        for at in sides {
            let is_reserved = self.reservations.iter().any(|(&start, size)| (start..start + size).contains(&at));
            if is_reserved && self.physical(at, len).is_none() {
                return Err(self.violation(format!("{len} bytes at {at:#x} are copied, and are not all mapped")));
            }
        }
        self.copies.iter_mut().for_each(|copies| copies.push([sides[0], sides[1], len]));
        Ok(())
    }
}

impl Drop for State {
    fn drop(&mut self) {
        for (&at, &size) in &self.reservations {
            // SAFETY: the provider is gone, and its addresses with it.
            let _ = NonNull::new(at as *mut u8).map(|at| unsafe { sys::unmap(at, size) });
        }
    }
}

fn full(call: &'static str) -> Error {
    Error::native(ErrorKind::OutOfMemory, call, 2, "SIM_ERROR_OUT_OF_MEMORY")
}

impl Sim {
    pub(crate) fn new(values: &Values) -> Self {
        let info = ProviderInfo {
            device: Some(values.device),
            alignment: 256,
            max_alignment: 256,
            capacity: Some(values.size),
            ..ProviderInfo::new("sim", MemoryKind::Device, Access::None)
        };
        Self { info, state: Arc::default(), gate: Arc::default() }
    }

    /// The controls of `provider`, if it is a `sim`.
    pub fn of(provider: &dyn Provider) -> Option<&Self> {
        (provider as &dyn Any).downcast_ref()
    }

    /// Lets `skip` more calls through, then fails one with `kind`.
    pub fn fail_call(&self, skip: u64, kind: ErrorKind) {
        let mut state = lock(&self.state);
        state.fault = Some(((state.usage.calls + 1).saturating_add(skip), kind));
    }

    /// From now on, chunks use up the capacity as they would that of a real device.
    #[doc(hidden)]
    pub fn round_like_a_driver(&self) {
        let mut state = lock(&self.state);
        state.rounding = Some(state.chunks.values().map(|&size| rounding(size)).sum());
    }

    /// Refuses every request for memory while `refusing` is true.
    pub fn refuse(&self, refusing: bool) {
        lock(&self.state).refusing = refusing;
    }

    /// What the device has out.
    pub fn usage(&self) -> Usage {
        lock(&self.state).usage
    }

    /// Each misuse so far, such as unmapping or reusing memory under pending work, or an illegal call during capture.
    pub fn violations(&self) -> Vec<String> {
        lock(&self.state).violations.clone()
    }

    /// The physical bytes behind some addresses, or `None` if any is unmapped. Aliases give equal ranges.
    pub fn physical(&self, ptr: NonNull<u8>, len: usize) -> Option<Vec<Range<u64>>> {
        lock(&self.state).physical(ptr.addr().get(), len)
    }

    /// The physical bytes of every chunk and mapped page, in order.
    #[doc(hidden)]
    pub fn pieces(&self) -> Vec<Range<u64>> {
        let mut pieces: Vec<_> = lock(&self.state).mappings.values().cloned().collect();
        pieces.sort_unstable_by_key(|piece| piece.start);
        pieces.dedup();
        pieces
    }

    /// The address and physical bytes of every chunk and mapped page.
    #[doc(hidden)]
    pub fn mappings(&self) -> BTreeMap<usize, Range<u64>> {
        lock(&self.state).mappings.clone()
    }

    /// Runs `work`, and gives the destination, source and length of each copy that was made meanwhile.
    #[doc(hidden)]
    pub fn copies_during(&self, work: impl FnOnce()) -> Vec<[usize; 3]> {
        lock(&self.state).copies = Some(Vec::new());
        work();
        lock(&self.state).copies.take().unwrap_or_default()
    }

    fn enter(&self, call: &'static str) -> Result<MutexGuard<'_, State>> {
        let mut state = lock(&self.state);
        state.enter(call)?;
        Ok(state)
    }
}

// SAFETY: every chunk is a reservation of its own, and `Access::None` promises no data.
unsafe impl Provider for Sim {
    fn info(&self) -> &ProviderInfo {
        &self.info
    }

    fn alloc(&self, size: usize, align: usize) -> Result<NonNull<u8>> {
        self.info.check_request(size, align)?;
        let mut state = self.enter("simAlloc")?;
        let added = state.rounding.map_or(0, |_| rounding(size));
        let backing = state.take_physical("simAlloc", size, self.info.capacity.map(|all| all.saturating_sub(added)))?;
        let chunk = state.addresses.take(size).inspect_err(|_| state.usage.used_bytes -= size)?;
        state.rounding = state.rounding.map(|sum| sum + added);
        state.chunks.insert(chunk.addr().get(), size);
        state.mappings.insert(chunk.addr().get(), backing);
        Ok(chunk)
    }

    unsafe fn free(&self, ptr: NonNull<u8>, size: usize) -> Result<()> {
        let (mut state, at) = (self.enter("simFree")?, ptr.addr().get());
        if state.chunks.get(&at) != Some(&size) {
            return Err(state.violation(format!("free of {size} bytes at {at:#x} matches no chunk")));
        }
        state.require_unused(at..at + size)?;
        state.chunks.remove(&at);
        state.mappings.remove(&at);
        state.usage.used_bytes -= size;
        state.rounding = state.rounding.map(|sum| sum - rounding(size));
        state.addresses.give(at, size);
        Ok(())
    }

    unsafe fn fill(&self, _ptr: NonNull<u8>, _byte: u8, _len: usize) -> Result<()> {
        self.enter("simFill").map(drop)
    }

    unsafe fn copy(&self, to: NonNull<u8>, from: NonNull<u8>, len: usize) -> Result<()> {
        self.enter("simCopy")?.copy([to, from].map(|side| side.addr().get()), len)
    }

    unsafe fn copy_on(&self, to: NonNull<u8>, from: NonNull<u8>, len: usize, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise, and nothing is touched.
        unsafe { self.copy(to, from, len) }?;
        for side in [to, from] {
            self.reuse(side, len, Some(stream));
            self.launch(stream, side, len);
        }
        Ok(())
    }

    fn pages(&self) -> Option<&dyn Pages> {
        Some(self)
    }

    fn streams(&self) -> Option<&dyn Streams> {
        Some(self)
    }
}
