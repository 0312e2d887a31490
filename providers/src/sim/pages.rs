//! Simulated pages. A page's handle is its physical address.

use super::Sim;
use crate::{Page, Pages, Result, sys};
use std::ptr::NonNull;

// SAFETY: physical ranges are never reused, and each reservation is a mapping of its own.
unsafe impl Pages for Sim {
    fn granularity(&self) -> usize {
        sys::HUGE_PAGE
    }

    fn available(&self) -> Option<usize> {
        self.info.capacity.map(|capacity| capacity - self.usage().used_bytes)
    }

    fn reserve(&self, size: usize) -> Result<NonNull<u8>> {
        let mut state = self.enter("simReserve")?;
        let at = sys::reserve(size, sys::HUGE_PAGE)?;
        state.reservations.insert(at.addr().get(), size);
        state.usage.reserved_bytes += size;
        Ok(at)
    }

    unsafe fn unreserve(&self, at: NonNull<u8>, size: usize) -> Result<()> {
        let (mut state, start) = (self.enter("simUnreserve")?, at.addr().get());
        if state.reservations.get(&start) != Some(&size) || state.mappings.range(start..start + size).next().is_some() {
            return Err(state.violation(format!("{start:#x} is not a whole, empty reservation")));
        }
        state.reservations.remove(&start);
        state.usage.reserved_bytes -= size;
        // SAFETY: the table says that this is a whole reservation.
        unsafe { sys::unmap(at, size) }
    }

    fn create(&self, size: usize) -> Result<Page> {
        let mut state = self.enter("simCreate")?;
        let handle = state.take_physical("simCreate", size, self.info.capacity)?.start;
        state.pages.insert(handle, 0);
        Ok(Page { handle, size })
    }

    fn create_on_host(&self, size: usize) -> Result<Page> {
        let mut state = self.enter("simCreateOnHost")?;
        let handle = state.new_physical(size).start;
        state.pages.insert(handle, 0);
        state.host_pages.insert(handle);
        state.usage.host_bytes += size;
        Ok(Page { handle, size })
    }

    unsafe fn destroy(&self, page: Page) -> Result<()> {
        let mut state = self.enter("simDestroy")?;
        if state.pages.get(&page.handle) != Some(&0) {
            return Err(state.violation(format!("{page:?} is destroyed twice or while mapped")));
        }
        state.pages.remove(&page.handle);
        let is_on_host = state.host_pages.remove(&page.handle);
        *if is_on_host { &mut state.usage.host_bytes } else { &mut state.usage.used_bytes } -= page.size;
        Ok(())
    }

    unsafe fn map(&self, at: NonNull<u8>, pages: &[Page]) -> Result<()> {
        let (mut state, mut at) = (self.enter("simMap")?, at.addr().get());
        for page in pages {
            let occupied = state.mappings.insert(at, page.handle..page.handle + page.size as u64).is_some();
            match state.pages.get_mut(&page.handle) {
                Some(mappings) if !occupied => *mappings += 1,
                _ => return Err(state.violation(format!("{page:?} is dead, or {at:#x} is mapped already"))),
            }
            state.usage.page_maps += 1;
            at += page.size;
        }
        Ok(())
    }

    unsafe fn unmap(&self, at: NonNull<u8>, pages: &[Page]) -> Result<()> {
        let (mut state, mut at) = (self.enter("simUnmap")?, at.addr().get());
        state.require_unused(at..at + pages.iter().map(|page| page.size).sum::<usize>())?;
        for page in pages {
            if state.mappings.remove(&at).is_none_or(|backing| backing.start != page.handle) {
                return Err(state.violation(format!("{page:?} is not mapped at {at:#x}")));
            }
            state.pages.entry(page.handle).and_modify(|mappings| *mappings -= 1);
            at += page.size;
        }
        Ok(())
    }
}
