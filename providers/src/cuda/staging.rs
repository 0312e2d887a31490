//! Bulk copies between the device and the host. Pageable memory goes through small pinned slots.
//!
//! The driver stages such a copy too, but on one thread, and so at a fraction of the link's speed.

use super::api::cu;
use super::context::Context;
use super::owned::CudaStream;
use crate::{Direction, OwnedStream, Result, Transfer, lock, sys};
use std::ptr::{NonNull, with_exposed_provenance_mut as pointer};
use std::sync::{Arc, Mutex};

const SLOT: usize = 4 << 20;
/// One thread copies 5 to 10 GB/s, and this many keep the link busy.
const MOST_LANES: usize = 12;

/// # Safety
/// As for `Provider::pin`.
pub(super) unsafe fn pin(context: &Context, host: NonNull<u8>, len: usize) -> Result<()> {
    let _entered = context.enter()?;
    // SAFETY: the caller's promise.
    unsafe { cu!(context.api, cuMemHostRegister(host.as_ptr().cast(), len, 0)) }
}

/// # Safety
/// As for `Provider::unpin`.
pub(super) unsafe fn unpin(context: &Context, host: NonNull<u8>) -> Result<()> {
    let _entered = context.enter()?;
    // SAFETY: the caller's promise.
    unsafe { cu!(context.api, cuMemHostUnregister(host.as_ptr().cast())) }
}

/// # Safety
/// As for `Provider::transfer`, with pieces that are pinned.
pub(super) unsafe fn copy_pinned(
    context: &Context,
    stream: &CudaStream,
    mut pieces: impl Iterator<Item = Transfer>,
    direction: Direction,
) -> Result<()> {
    let (api, _entered, stream) = (context.api, context.enter()?, stream.stream().as_raw());
    let queued = pieces.try_for_each(|Transfer { own, host, len }| {
        let (to, from) = if direction == Direction::ToHost { (host, own) } else { (own, host) };
        // SAFETY: the caller's promise.
        unsafe { cu!(api, cuMemcpyAsync(pointer(to), pointer(from), len, stream)) }
    });
    // SAFETY: the stream is alive.
    let wait = || unsafe { cu!(api, cuStreamSynchronize(stream)) };
    // Even after a failure, no copy may be left pending on memory that is about to be unmapped.
    queued.and(wait().inspect_err(|_| drop(wait())))
}

/// What one thread copies through.
pub(super) struct Lane {
    stream: CudaStream,
    slot: usize,
    context: Arc<Context>,
}

impl Lane {
    fn new(context: &Arc<Context>) -> Result<Self> {
        let (stream, slot) = (CudaStream::new(context)?, sys::map_bulk(SLOT)?);
        // SAFETY: the mapping is new, and nobody else has it.
        unsafe { pin(context, slot, SLOT).inspect_err(|_| drop(sys::unmap(slot, SLOT))) }?;
        Ok(Self { stream, slot: slot.as_ptr().expose_provenance(), context: context.clone() })
    }

    /// # Safety
    /// As for `Provider::transfer`, and the pieces fit in the slot together.
    unsafe fn copy(&mut self, pieces: &[Transfer], direction: Direction) -> Result<()> {
        let staged =
            || pieces.iter().scan(self.slot, |next, piece| Some((std::mem::replace(next, *next + piece.len), piece)));
        // SAFETY: the caller's promise. The host touches the slot only while the stream is idle.
        unsafe {
            if direction == Direction::FromHost {
                staged().for_each(|(slot, piece)| {
                    pointer::<u8>(slot).copy_from_nonoverlapping(pointer(piece.host), piece.len)
                });
            }
            let in_slot = staged().map(|(host, &piece)| Transfer { host, ..piece });
            copy_pinned(&self.context, &self.stream, in_slot, direction)?;
            if direction == Direction::ToHost {
                staged().for_each(|(slot, piece)| {
                    pointer::<u8>(piece.host).copy_from_nonoverlapping(pointer(slot), piece.len)
                });
            }
        }
        Ok(())
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        let Some(slot) = NonNull::new(pointer(self.slot)) else { return };
        // SAFETY: the slot is this value's, and no copy is pending.
        let _ = unsafe { unpin(&self.context, slot).and_then(|()| sys::unmap(slot, SLOT)) };
    }
}

/// The same bytes, in batches that each fill a slot.
fn batches(pieces: &[Transfer]) -> Vec<Vec<Transfer>> {
    let (mut batches, mut room) = (Vec::<Vec<_>>::new(), 0);
    for &(mut rest) in pieces {
        while rest.len > 0 {
            if room == 0 {
                batches.push(Vec::new());
                room = SLOT;
            }
            let len = rest.len.min(room);
            batches.last_mut().into_iter().for_each(|batch| batch.push(Transfer { len, ..rest }));
            (rest, room) = (Transfer { own: rest.own + len, host: rest.host + len, len: rest.len - len }, room - len);
        }
    }
    batches
}

/// # Safety
/// As for `Provider::transfer`.
pub(super) unsafe fn transfer(
    context: &Arc<Context>,
    lanes: &mut Vec<Lane>,
    pieces: &[Transfer],
    direction: Direction,
) -> Result<()> {
    let batches = batches(pieces);
    let count = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_LANES).min(batches.len());
    while lanes.len() < count {
        lanes.push(Lane::new(context)?);
    }
    let (queue, failure) = (Mutex::new(batches.iter()), Mutex::new(None));
    let work = |lane: &mut Lane| {
        // SAFETY: the caller's promise, and each batch fits in a slot.
        let done =
            std::iter::from_fn(|| lock(&queue).next()).try_for_each(|batch| unsafe { lane.copy(batch, direction) });
        done.err().into_iter().for_each(|error| *lock(&failure) = Some(error));
    };
    std::thread::scope(|scope| {
        let mut lanes = lanes[..count].iter_mut();
        let own = lanes.next();
        // A thread that cannot start leaves its share to the others.
        lanes.for_each(|lane| drop(std::thread::Builder::new().spawn_scoped(scope, || work(lane))));
        own.into_iter().for_each(work);
    });
    lock(&failure).take().map_or(Ok(()), Err)
}

#[test]
fn batches_cover_each_byte_once() {
    let piece = |own, host, len| Transfer { own, host, len };
    let split = batches(&[piece(0, 100, 512), piece(4096, 700, 2 * SLOT)]);
    let (first, second) = (SLOT - 512, 2 * SLOT - 512);
    let expected = [
        vec![piece(0, 100, 512), piece(4096, 700, first)],
        vec![piece(4096 + first, 700 + first, SLOT)],
        vec![piece(4096 + second, 700 + second, 512)],
    ];
    assert_eq!(split, expected);
}
