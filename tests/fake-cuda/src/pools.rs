//! The driver's own stream-ordered pools. They cache nothing.

use crate::*;
use std::collections::HashMap;

const RESERVED_HIGH: u32 = 6;
const USED_HIGH: u32 = 8;

#[derive(Default)]
pub struct Pools {
    /// By address: the pool, the size, and whether a graph has allocated it.
    blocks: HashMap<usize, (Handle, usize, bool)>,
    /// By pool.
    used_high: HashMap<Handle, usize>,
    /// By device, where it is not the default one.
    current: HashMap<i32, Handle>,
}

fn default_pool(device: i32) -> Handle {
    0x11 + device as Handle
}

impl Pools {
    /// Says whether it was a block of a pool.
    pub fn forget(&mut self, address: usize) -> bool {
        self.blocks.remove(&address).is_some()
    }

    fn used(&self, pool: Handle) -> usize {
        self.blocks.values().filter(|block| block.0 == pool && !block.2).map(|block| block.1).sum()
    }

    fn current(&self, device: i32) -> Handle {
        self.current.get(&device).copied().unwrap_or(default_pool(device))
    }
}

impl Driver {
    fn alloc_on(&mut self, out: Out<'_, usize>, size: usize, pool: Option<Handle>, handle: Handle) -> Result {
        let (stream, out) = (self.usable_stream(handle)?, out.ok_or(INVALID_VALUE)?);
        let (device, is_captured) =
            (self.contexts.device_of(self.streams.context_of(stream))?, self.status(handle)?.0 != 0);
        if size == 0 {
            return put(Some(out), 0);
        }
        let (address, pool) =
            (self.memory.add_chunk(size, Some(device), None)?, pool.unwrap_or(self.pools.current(device)));
        self.pools.blocks.insert(address, (pool, size, is_captured));
        let used = self.pools.used(pool);
        self.pools.used_high.entry(pool).and_modify(|high| *high = used.max(*high)).or_insert(used);
        put(Some(out), address)
    }

    /// No address is given twice, so the memory can go at once.
    fn free_on(&mut self, address: usize, handle: Handle) -> Result {
        let is_captured = self.usable_stream(handle).and_then(|_| self.status(handle))?.0 != 0;
        let is_of_graph = self.pools.blocks.get(&address).is_some_and(|block| block.2);
        if address != 0 && (!self.is_device_chunk(address) || is_captured && !is_of_graph) {
            return Err(INVALID_VALUE);
        }
        self.pools.forget(address);
        self.memory.remove_chunk(address);
        Ok(())
    }
}

calls! {
    fn cuMemAllocAsync(driver, out: Out<'_, usize>, size: usize, stream: Handle) {
        driver.alloc_on(out, size, None, stream)
    }

    fn cuMemAllocAsync_ptsz(driver, out: Out<'_, usize>, size: usize, stream: Handle) {
        driver.alloc_on(out, size, None, per_thread(stream))
    }

    fn cuMemAllocFromPoolAsync(driver, out: Out<'_, usize>, size: usize, pool: Handle, stream: Handle) {
        driver.alloc_on(out, size, Some(pool), stream)
    }

    fn cuMemAllocFromPoolAsync_ptsz(driver, out: Out<'_, usize>, size: usize, pool: Handle, stream: Handle) {
        driver.alloc_on(out, size, Some(pool), per_thread(stream))
    }

    fn cuMemFreeAsync(driver, address: usize, stream: Handle) {
        driver.free_on(address, stream)
    }

    fn cuMemFreeAsync_ptsz(driver, address: usize, stream: Handle) {
        driver.free_on(address, per_thread(stream))
    }

    fn cuDeviceGetDefaultMemPool(driver, out: Out<'_, Handle>, device: i32) {
        driver.contexts.check_device(device).and_then(|()| put(out, default_pool(device)))
    }

    fn cuDeviceGetMemPool(driver, out: Out<'_, Handle>, device: i32) {
        put(out, driver.pools.current(device))
    }

    fn cuDeviceSetMemPool(driver, device: i32, pool: Handle) {
        driver.pools.current.insert(device, pool);
        Ok(())
    }

    fn cuMemPoolCreate(driver, out: Out<'_, Handle>) {
        put(out, driver.new_handle())
    }

    fn cuMemPoolDestroy(driver, pool: Handle) {
        driver.pools.current.retain(|_, current| *current != pool);
        Ok(())
    }

    fn cuMemPoolTrimTo(_driver) {
        Ok(())
    }

    fn cuMemPoolSetAccess(_driver) {
        Ok(())
    }

    fn cuMemPoolGetAttribute(driver, pool: Handle, attribute: u32, out: Out<'_, usize>) {
        let high = driver.pools.used_high.get(&pool).copied().unwrap_or(0);
        put(out, if [USED_HIGH, RESERVED_HIGH].contains(&attribute) { high } else { driver.pools.used(pool) })
    }

    fn cuMemPoolSetAttribute(driver, pool: Handle, attribute: u32) {
        (attribute == USED_HIGH).then(|| driver.pools.used_high.insert(pool, driver.pools.used(pool)));
        Ok(())
    }
}
