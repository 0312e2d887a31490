//! The beginnings and ends of streams, captures and contexts.

use crate::captures::{self, Origin};
use crate::driver::{self, Code, Handle, Real, SUCCESS, code_of};
use crate::{blocks, homes};
use dashmap::DashMap;
use std::sync::LazyLock;
use umpool::Stream;

/// Each stream that we saw being made, and will see destroyed, with its context.
static STREAMS: LazyLock<DashMap<Stream, Handle>> = LazyLock::new(DashMap::new);
/// By device, the references to its primary context that we know of.
static RETAINS: LazyLock<DashMap<i32, usize>> = LazyLock::new(DashMap::new);

pub fn stream_made(stream: Stream) {
    driver::current_context().into_iter().for_each(|context| _ = STREAMS.insert(stream, context));
}

pub fn is_watched(stream: Stream) -> bool {
    STREAMS.contains_key(&stream)
}

pub fn destroy_stream(real: impl Real, stream: Stream) -> Code {
    if STREAMS.remove(&stream).is_some()
        // A pool that has failed to let go of the stream may still use it.
        && let Err(error) = homes::all().iter().try_for_each(|home| home.detach(Some(stream)))
    {
        return code_of(&error);
    }
    captures::close(Origin::of(stream));
    real()
}

/// Any stream may join a capture unseen. So none stays attached, and the pools ask about each at every call.
pub fn begin_capture(real: impl Real, stream: Stream) -> Code {
    // Asking for the context of a stream that cannot begin a capture could spoil another.
    let can_begin = !stream.is_legacy() && driver::is_capturing(stream) == Ok(false);
    let Some(context) = can_begin.then(|| driver::context_of(stream).ok()).flatten() else { return real() };
    let first = homes::all().into_iter().next();
    // SAFETY: the stream is alive.
    let gate =
        first.and_then(|home| unsafe { home.ordered.provider().streams()?.clearing()?.expect_capture(stream) }.ok());
    let is_new = captures::open(Origin::of(stream), context, gate);
    let code =
        homes::all().iter().try_for_each(|home| home.detach(None)).map_or_else(|error| code_of(&error), |()| real());
    if code != SUCCESS && is_new {
        captures::close(Origin::of(stream));
    }
    code
}

pub fn end_capture(real: impl Real, stream: Stream) -> Code {
    let code = real();
    // Some errors end the capture, and others leave it open.
    if driver::is_capturing(stream) == Ok(false) {
        captures::close(Origin::of(stream));
    }
    code
}

/// Gives back all that can be, while the context still works. If it is sure to end, its blocks are the driver's to free.
fn prepare(context: Handle, is_sure: bool) {
    let home = homes::all().into_iter().find(|home| home.context == context && is_sure);
    for (block, pool) in home.iter().flat_map(|home| blocks::take_whole(home)) {
        // SAFETY: the program has given up the block, and the pool serves no more requests.
        let _ = unsafe { pool.disown(block).or_else(|_| pool.free(block)) };
    }
    drop(home);
    homes::close_if_unused(context).iter().flat_map(|home| home.pools()).for_each(|pool| _ = pool.trim(0));
}

/// Pools that are left must not touch their streams and events again. Their live stream-ordered blocks stay mapped.
fn bury(context: Handle) {
    STREAMS.retain(|_, home| *home != context);
    captures::close_all_in(context);
    let Some(home) = homes::remove(context) else { return };
    home.pools().iter().filter_map(|pool| pool.inside()).for_each(|inside| inside.abandon());
    // SAFETY: the pool refuses the call, so only its trace hears of it.
    blocks::take_whole(&home).into_iter().for_each(|(block, pool)| _ = unsafe { pool.free(block) });
}

pub fn destroy_context(real: impl Real, context: Handle) -> Code {
    homes::is_made(context).then(|| prepare(context, true));
    let code = real();
    (code == SUCCESS).then(|| bury(context));
    code
}

pub fn primary_retained(device: i32) {
    *RETAINS.entry(device).or_default() += 1;
}

/// The driver does not say how many references are left. So our count only tells when to prepare, which is always safe.
pub fn release_primary(real: impl Real, device: i32) -> Code {
    let left =
        RETAINS.entry(device).and_modify(|count| *count = count.saturating_sub(1)).or_default().downgrade().to_owned();
    end_primary(real, device, (left == 0).then_some(false))
}

pub fn reset_primary(real: impl Real, device: i32) -> Code {
    end_primary(real, device, Some(true))
}

/// `is_sure` is given if the context is likely to end.
fn end_primary(real: impl Real, device: i32, is_sure: Option<bool>) -> Code {
    let Some(context) = driver::primary_context(device) else { return real() };
    is_sure.inspect(|&is_sure| prepare(context, is_sure));
    let code = real();
    if code == SUCCESS && is_sure == Some(true) || !driver::is_primary_active(device) {
        bury(context);
    }
    code
}
