//! Which scope each graph capture belongs to.

use crate::Scope;
use crate::scope::Watch;
use std::sync::Arc;
use umpool_providers::{Error, Event, Keep, Result, Stream, Streams};

pub(super) struct Announced {
    pub stream: Stream,
    pub scope: Scope,
    /// The end of the stream's work from before the capture, if the scope has blocks that this work may use.
    pub earlier_work: Option<Arc<dyn Event>>,
    /// Keeps clearing away.
    pub _gate: Option<Keep>,
}

#[derive(Default)]
pub(super) struct Captures {
    announced: Vec<Announced>,
    /// Captures that have used the pool, by id.
    seen: Vec<(u64, Watch)>,
}

impl Captures {
    pub(super) fn are_announced(&self) -> bool {
        !self.announced.is_empty()
    }

    pub(super) fn is_announced_on(&self, stream: Stream) -> bool {
        self.announced.iter().any(|known| known.stream == stream)
    }

    pub(super) fn begin(&mut self, announced: Announced) {
        self.announced.push(announced);
    }

    pub(super) fn end(&mut self, stream: Stream) -> Result<()> {
        let index = self.announced.iter().position(|known| known.stream == stream);
        self.announced.swap_remove(index.ok_or_else(|| Error::argument("no capture is announced on this stream"))?);
        Ok(())
    }

    pub(super) fn forget_announced(&mut self) {
        self.announced.clear();
    }

    /// The work from before the capture on this stream or, given none, on each.
    pub(super) fn earlier_work(&self, stream: Option<Stream>) -> Vec<(Stream, Arc<dyn Event>)> {
        let wanted = self.announced.iter().filter(|known| stream.is_none_or(|stream| stream == known.stream));
        wanted.filter_map(|known| Some((known.stream, known.earlier_work.clone()?))).collect()
    }

    fn watch_of(&self, id: u64) -> Option<&Watch> {
        self.seen.iter().rev().find(|(known, _)| *known == id).map(|(_, watch)| watch)
    }

    pub(super) fn has_seen(&self, id: u64) -> bool {
        self.watch_of(id).is_some()
    }

    /// The scope for capture `id`, which `stream` is part of. The graph keeps it alive from now on.
    pub(super) fn scope(&mut self, id: u64, stream: Stream, streams: &dyn Streams) -> Result<Scope> {
        if let Some(token) = self.watch_of(id).and_then(Watch::token) {
            return Ok(Scope(token));
        }
        let mut scope = Scope::new();
        for announced in &self.announced {
            // SAFETY: an announced stream is alive until its capture ends.
            if unsafe { streams.capture(announced.stream) }? == Some(id) {
                scope = announced.scope.clone();
            }
        }
        // SAFETY: the caller has just seen the stream capturing.
        unsafe { streams.keep_with_graph(stream, scope.0.clone()) }?;
        self.seen.retain(|(_, scope)| !scope.is_gone());
        self.seen.push((id, Watch::new(&scope.0)));
        Ok(scope)
    }
}
