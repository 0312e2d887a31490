//! What a pool on pages can do beyond placing blocks: sleep, reserve, and move back what has overflowed.

use super::domain::{Domain, Effort};
use super::errands::Errands;
use super::reserved::Reserved;
use super::saved::Saved;
use crate::Block;
use crate::source::persist;
use crate::strategy::{Paged, Request};
use crate::sync::Lock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use umpool_providers::{Access, Result};

/// The contents of a sleeping pool.
pub(super) struct Locker {
    /// Locked only during the turn for unmapping.
    saved: Lock<Saved>,
    host_bytes: AtomicUsize,
}

impl Locker {
    pub(super) fn new() -> Self {
        Self { saved: Lock::new(Saved::default()), host_bytes: 0.into() }
    }

    pub(super) fn host_bytes(&self) -> usize {
        self.host_bytes.load(Relaxed)
    }

    fn with<T>(&self, work: impl FnOnce(&mut Saved) -> T) -> T {
        let mut saved = self.saved.lock();
        let result = work(&mut saved);
        self.host_bytes.store(saved.host_bytes(), Relaxed);
        result
    }
}

/// A pool that has all three.
pub(super) trait OnPages {
    fn parts(&self) -> (Errands<'_>, &Reserved, &Locker);
}

/// The bytes whose contents matter.
fn precious(errands: Errands<'_>, reserved: &Reserved) -> Vec<Block> {
    let of_domain = |id| Domain::blocks(&mut errands.domains.visit(id)).precious();
    errands.domains.ids().flat_map(of_domain).chain(reserved.blocks()).collect()
}

/// Gives up the views and pages that no block needs, so that they cost no time later.
fn shed(errands: Errands<'_>) -> Result<()> {
    errands.domains.ids().try_for_each(|id| errands.evict(id, Effort::Utmost, false).map(drop))?;
    errands.release(0).map(drop)
}

impl<P: OnPages> Paged for P {
    unsafe fn sleep(&self, keeps_contents: bool) -> Result<()> {
        let (errands @ Errands { store, source, .. }, reserved, locker) = self.parts();
        let frames = store.frames();
        frames.wait_for_additions();
        let shed = shed(errands);
        let _turn = errands.turns.unmapping();
        let saved = shed.and_then(|()| match keeps_contents {
            // SAFETY: live blocks and scopes are mapped, and the caller promises the rest.
            true => locker.with(|saved| unsafe { saved.save(&source.provider, precious(errands, reserved)) }),
            false => Ok(()),
        });
        if let Err(error) = saved.and_then(|()| frames.set_all_mapped(false)) {
            // If even this fails, the pool sleeps with its pages, and a wake maps them again.
            frames.set_all_mapped(true).map_err(|again| again.context("the pool is left asleep"))?;
            locker.with(|saved| saved.forget(false));
            source.set_asleep(false);
            return Err(error);
        }
        // A page that the provider will not take stays held until a later trim or sleep.
        persist(|| frames.empty());
        Ok(())
    }

    fn drop_pages(&self) -> Result<()> {
        let errands = self.parts().0;
        let _turn = errands.turns.unmapping();
        errands.store.frames().clear()
    }

    fn wake(&self) -> Result<()> {
        let (errands @ Errands { store, source, .. }, reserved, locker) = self.parts();
        shed(errands)?;
        let (frames, _turn) = (store.frames(), errands.turns.unmapping());
        let restored = frames.fill().and_then(|()| frames.set_all_mapped(true)).and_then(|()| {
            // SAFETY: everything is mapped, and nothing may use a pool that is asleep.
            locker.with(|saved| unsafe { saved.restore(precious(errands, reserved)) })
        });
        match restored {
            Ok(()) => {
                locker.with(|saved| saved.forget(source.info.access == Access::Copied));
                source.set_asleep(false);
            }
            Err(_) => persist(|| frames.clear()),
        }
        restored
    }

    fn sleeping_bytes(&self) -> usize {
        let Errands { store, source, .. } = self.parts().0;
        if source.is_asleep() { store.frames().bytes_off_device() } else { 0 }
    }

    fn release_host_memory(&self, copy_too: bool) -> Result<()> {
        let (errands, _, locker) = self.parts();
        let _turn = errands.turns.unmapping();
        (copy_too && !errands.source.is_asleep()).then(|| locker.with(|saved| saved.forget(false)));
        errands.store.frames().destroy_loose(true)
    }

    unsafe fn move_back(&self) -> Result<()> {
        let errands = self.parts().0;
        let _turn = errands.turns.unmapping();
        errands.store.move_to_device()
    }

    fn is_on_host(&self, block: Block) -> bool {
        let frames = self.parts().0.store.frames().on_host();
        frames.iter().any(|frame| frame.start < block.address + block.size && block.address < frame.end)
    }

    fn alloc_reserved(&self, request: Request, most: usize) -> Result<usize> {
        let (errands, reserved, _) = self.parts();
        let _turn = errands.turns.unmapping();
        reserved.open(errands.store, request, most)
    }

    fn resize_reserved(&self, address: usize, request: Request) -> Result<()> {
        let (errands, reserved, _) = self.parts();
        let _turn = errands.turns.unmapping();
        reserved.resize(errands.store, address, request)
    }

    fn is_reserved(&self, address: usize) -> bool {
        self.parts().1.has(address)
    }
}
