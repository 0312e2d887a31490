//! Chunks, pages, and who may reach them. Addresses are only numbers.

use crate::contexts::DEVICE_BYTES;
use crate::*;
use std::collections::{BTreeMap, BTreeSet, HashMap};

const GRANULARITY: usize = 2 << 20;
const LOCATION_DEVICE: u32 = 1;
const MAX_PEERS: usize = 8;
/// Far from any address that the process really has.
const FIRST_ADDRESS: usize = 0x1000_0000_0000;

/// The start of `CUmemAllocationProp`.
#[repr(C)]
struct Properties {
    _kinds: [u32; 2],
    location_kind: u32,
    device: i32,
}

/// `CUmemAccessDesc`.
#[repr(C)]
struct Access {
    _kind: u32,
    device: i32,
    _flags: u32,
}

/// A chunk, or a page where it is mapped.
struct Piece {
    size: usize,
    /// `None` for memory that every device can reach.
    device: Option<i32>,
    is_page: bool,
    /// The context that a chunk ends with. A stream-ordered one has none.
    context: Option<Handle>,
    reached_by: BTreeSet<i32>,
}

#[derive(Default)]
pub struct Memory {
    pieces: BTreeMap<usize, Piece>,
    /// Each one's device, size, and the bytes of it that are the device's.
    pages: HashMap<Handle, (i32, usize, usize)>,
    reservations: BTreeMap<usize, usize>,
    /// The start and end of each registered range of the host's.
    pinned: BTreeMap<usize, usize>,
    used: HashMap<i32, usize>,
    /// The peers that have ever had access to each device.
    peers: HashMap<i32, BTreeSet<i32>>,
    addresses_given: usize,
}

impl Memory {
    fn new_addresses(&mut self, size: usize) -> usize {
        let address = FIRST_ADDRESS + self.addresses_given;
        self.addresses_given += size.next_multiple_of(GRANULARITY);
        address
    }

    pub fn charge(&mut self, device: i32, size: usize) -> Result {
        let used = self.used.entry(device).or_default();
        *used = used.checked_add(size).filter(|&used| used <= DEVICE_BYTES).ok_or(OUT_OF_MEMORY)?;
        Ok(())
    }

    fn credit(&mut self, device: i32, size: usize) {
        *self.used.entry(device).or_default() -= size;
    }

    pub fn add_chunk(&mut self, size: usize, device: Option<i32>, context: Option<Handle>) -> Result<usize> {
        device.map(|device| self.charge(device, size)).transpose()?;
        let (address, reached_by) = (self.new_addresses(size), device.into_iter().collect());
        self.pieces.insert(address, Piece { size, device, is_page: false, context, reached_by });
        Ok(address)
    }

    pub fn remove_chunk(&mut self, address: usize) {
        if let Some(Piece { size, device: Some(device), .. }) = self.pieces.remove(&address) {
            self.credit(device, size);
        }
    }

    pub fn remove_chunks_of(&mut self, context: Handle) {
        let chunks = self.pieces.iter().filter(|(_, piece)| piece.context == Some(context));
        chunks
            .map(|(&address, _)| address)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|address| self.remove_chunk(address));
    }

    /// The addresses of the pieces under a range, which must leave no gap.
    fn under(&self, address: usize, len: usize) -> Result<Vec<usize>> {
        let (mut at, mut found) = (address, Vec::new());
        while at < address + len {
            let (&start, piece) = self.pieces.range(..=at).next_back().ok_or(INVALID_VALUE)?;
            at = Some(start + piece.size).filter(|&end| end > at).ok_or(INVALID_VALUE)?;
            found.push(start);
        }
        Ok(found)
    }

    /// Like `under`, for a range that must be whole mapped pages.
    fn pages_under(&self, address: usize, len: usize) -> Result<Vec<usize>> {
        let found = self.under(address, len)?;
        let bytes: usize =
            found.iter().map(|start| &self.pieces[start]).filter(|piece| piece.is_page).map(|page| page.size).sum();
        if found.first() == Some(&address) && bytes == len { Ok(found) } else { Err(INVALID_VALUE) }
    }
}

impl Driver {
    fn alloc(&mut self, out: Out<'_, usize>, size: usize, is_on_device: bool) -> Result {
        self.unless_strict()?;
        let context = self.contexts.current()?;
        let device = Some(self.contexts.device_of(context)?).filter(|_| is_on_device);
        let out = out.filter(|_| size > 0).ok_or(INVALID_VALUE)?;
        put(Some(out), self.memory.add_chunk(size, device, Some(self.contexts.family_of(context)))?)
    }

    /// It waits for the current context, and for no other. For a stream-ordered block it does not wait.
    fn free(&mut self, address: usize) -> Result {
        if address == 0 {
            return Ok(());
        }
        self.unless_strict()?;
        let size = self.memory.pieces.get(&address).filter(|piece| !piece.is_page).ok_or(INVALID_VALUE)?.size;
        if !self.pools.forget(address) {
            self.finish_context(self.contexts.current()?);
        }
        self.require_idle(address, size).map(|()| self.memory.remove_chunk(address))
    }

    /// Whether a chunk of device memory starts here.
    pub fn is_device_chunk(&self, address: usize) -> bool {
        self.memory.pieces.get(&address).is_some_and(|piece| !piece.is_page && piece.device.is_some())
    }

    fn require_idle(&mut self, address: usize, len: usize) -> Result {
        match self.streams.is_in_use(&(address..address + len)) {
            true => Err(self.violation(format!("{address:#x} is released under pending work"), ILLEGAL_ADDRESS)),
            false => Ok(()),
        }
    }

    /// Whether the stream's device can reach all of a range.
    pub fn check_access(&self, stream: Handle, address: usize, len: usize) -> Result {
        let device = self.contexts.device_of(self.streams.context_of(stream))?;
        let mut pieces = self.memory.under(address, len)?.into_iter().map(|start| &self.memory.pieces[&start]);
        pieces
            .all(|piece| piece.device.is_none() || piece.reached_by.contains(&device))
            .then_some(())
            .ok_or(INVALID_VALUE)
    }

    /// Queues a copy or a fill. An address that the driver did not give is the host's.
    fn transfer(&mut self, handle: Handle, sides: &[usize], len: usize, needs_access: bool) -> Result {
        let (stream, ours) = (self.eager_stream(handle)?, FIRST_ADDRESS..FIRST_ADDRESS + self.memory.addresses_given);
        let leaves_its_pin = |&side| self.memory.pinned.range(..=side).any(|(_, &end)| side < end && end < side + len);
        if sides.iter().any(leaves_its_pin) {
            return Err(INVALID_VALUE);
        }
        let sides = sides.iter().filter(|side| ours.contains(side));
        for &side in sides.clone() {
            if needs_access { self.check_access(stream, side, len) } else { self.memory.under(side, len).map(drop) }?;
        }
        sides.for_each(|&side| _ = self.launch(stream, side..side + len));
        Ok(())
    }
}

calls! {
    fn cuMemGetInfo_v2(driver, free: Out<'_, usize>, total: Out<'_, usize>) {
        let used = driver.memory.used.get(&driver.contexts.device_of(driver.contexts.current()?)?).copied().unwrap_or(0);
        put(free, DEVICE_BYTES - used).and_then(|()| put(total, DEVICE_BYTES))
    }

    fn cuMemAlloc_v2(driver, out: Out<'_, usize>, size: usize) {
        driver.alloc(out, size, true)
    }

    fn cuMemAllocManaged(driver, out: Out<'_, usize>, size: usize) {
        driver.alloc(out, size, false)
    }

    fn cuMemHostAlloc(driver, out: Out<'_, usize>, size: usize) {
        driver.alloc(out, size, false)
    }

    fn cuMemAllocHost_v2(driver, out: Out<'_, usize>, size: usize) {
        driver.alloc(out, size, false)
    }

    fn cuMemHostRegister_v2(driver, address: usize, len: usize) {
        driver.unless_strict()?;
        let is_new = driver.memory.pinned.range(..address + len).next_back().is_none_or(|(_, &end)| end <= address);
        is_new.then(|| _ = driver.memory.pinned.insert(address, address + len)).ok_or(INVALID_VALUE)
    }

    fn cuMemHostUnregister(driver, address: usize) {
        driver.unless_strict()?;
        driver.memory.pinned.remove(&address).map(drop).ok_or(INVALID_VALUE)
    }

    fn fakePinnedBytes(driver, out: Out<'_, usize>) {
        put(out, driver.memory.pinned.iter().map(|(start, end)| end - start).sum())
    }

    fn cuMemGetAddressRange_v2(driver, base: Out<'_, usize>, size: Out<'_, usize>, address: usize) {
        let start = driver.memory.under(address, 1).or(Err(NOT_FOUND))?[0];
        put(base, start).and(put(size, driver.memory.pieces[&start].size))
    }

    fn cuIpcGetMemHandle(driver, out: Out<'_, [u8; 64]>, address: usize) {
        let piece = &driver.memory.pieces[&driver.memory.under(address, 1)?[0]];
        piece.context.and(piece.device).ok_or(INVALID_VALUE).and_then(|_| put(out, [0; 64]))
    }

    fn cuMemFree_v2(driver, address: usize) {
        driver.free(address)
    }

    fn cuMemFreeHost(driver, address: usize) {
        if driver.is_device_chunk(address) { Err(INVALID_VALUE) } else { driver.free(address) }
    }

    fn cuMemGetAllocationGranularity(_driver, out: Out<'_, usize>) {
        put(out, GRANULARITY)
    }

    fn cuMemAddressReserve(driver, out: Out<'_, usize>, size: usize) {
        let address = driver.memory.new_addresses(size);
        driver.memory.reservations.insert(address, size);
        put(out, address)
    }

    fn cuMemAddressFree(driver, address: usize, size: usize) {
        let is_empty = driver.memory.pieces.range(address..address + size).next().is_none();
        (is_empty && driver.memory.reservations.remove(&address) == Some(size)).then_some(()).ok_or(INVALID_VALUE)
    }

    fn cuMemCreate(driver, out: Out<'_, Handle>, size: usize, properties: Option<&Properties>) {
        let properties = properties.filter(|_| size > 0 && size.is_multiple_of(GRANULARITY)).ok_or(INVALID_VALUE)?;
        let (device, charged) = match properties.location_kind {
            LOCATION_DEVICE => (properties.device, size),
            _ => (driver.contexts.device_of(driver.contexts.current()?)?, 0),
        };
        driver.contexts.check_device(device).and_then(|()| driver.memory.charge(device, charged))?;
        let page = driver.new_handle();
        driver.memory.pages.insert(page, (device, size, charged));
        put(out, page)
    }

    fn cuMemRelease(driver, page: Handle) {
        driver.memory.pages.remove(&page).map(|(device, _, charged)| driver.memory.credit(device, charged)).ok_or(INVALID_VALUE)
    }

    fn cuMemMap(driver, address: usize, size: usize, offset: usize, page: Handle) {
        let memory = &mut driver.memory;
        let &(device, ..) = memory.pages.get(&page).filter(|page| (offset, size) == (0, page.1)).ok_or(INVALID_VALUE)?;
        let is_reserved = memory.reservations.range(..=address).next_back().is_some_and(|(at, len)| address + size <= at + len);
        let is_vacant = memory.pieces.range(..address + size).next_back().is_none_or(|(at, piece)| at + piece.size <= address);
        (is_reserved && is_vacant).then_some(()).ok_or(INVALID_VALUE)?;
        memory.pieces.insert(address, Piece { size, device: Some(device), is_page: true, context: None, reached_by: BTreeSet::new() });
        Ok(())
    }

    fn cuMemUnmap(driver, address: usize, len: usize) {
        let pages = driver.memory.pages_under(address, len)?;
        driver.require_idle(address, len)?;
        pages.iter().for_each(|start| _ = driver.memory.pieces.remove(start));
        Ok(())
    }

    fn cuMemSetAccess(driver, address: usize, len: usize, access: *const Access, count: usize) {
        let starts = driver.memory.pages_under(address, len)?;
        let home = driver.memory.pieces[&address].device.ok_or(INVALID_VALUE)?;
        // SAFETY: the program passes that many.
        let devices: Vec<_> = unsafe { std::slice::from_raw_parts(access, count) }.iter().map(|one| one.device).collect();
        let mut peers = driver.memory.peers.get(&home).cloned().unwrap_or_default();
        for &device in devices.iter().filter(|&&device| device != home) {
            driver.contexts.check_device(device)?;
            driver.contexts.are_peers(device, home).then(|| peers.insert(device)).ok_or(INVALID_DEVICE)?;
        }
        (peers.len() <= MAX_PEERS).then(|| driver.memory.peers.insert(home, peers)).ok_or(TOO_MANY_PEERS)?;
        starts.into_iter().for_each(|start| _ = driver.memory.pieces.entry(start).and_modify(|page| page.reached_by.extend(&devices)));
        Ok(())
    }

    fn cuMemsetD8Async(driver, address: usize, _byte: u8, len: usize, stream: Handle) {
        driver.transfer(stream, &[address], len, true)
    }

    fn cuMemcpyAsync(driver, to: usize, from: usize, len: usize, stream: Handle) {
        driver.transfer(stream, &[to, from], len, true)
    }

    fn cuMemcpyDtoDAsync_v2(driver, to: usize, from: usize, len: usize, stream: Handle) {
        driver.transfer(stream, &[to, from], len, true)
    }

    fn cuMemcpyPeerAsync(driver, to: usize, _to_context: Handle, from: usize, _from_context: Handle, len: usize, stream: Handle) {
        driver.transfer(stream, &[to, from], len, false)
    }

    fn fakePeers(driver, device: i32, out: Out<'_, u32>) {
        put(out, driver.memory.peers.get(&device).into_iter().flatten().map(|peer| 1 << peer).sum())
    }
}
