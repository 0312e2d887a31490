//! Which scope each graph capture belongs to.

use crate::Scope;
use crate::scope::Watch;
use umpool_providers::{Error, Result, Stream, Streams};

#[derive(Default)]
pub(super) struct Captures {
    announced: Vec<(Stream, Scope)>,
    /// Captures that have used the pool, by id.
    seen: Vec<(u64, Watch)>,
}

impl Captures {
    pub(super) fn are_announced(&self) -> bool {
        !self.announced.is_empty()
    }

    pub(super) fn begin(&mut self, stream: Stream, scope: &Scope) -> Result<()> {
        if self.announced.iter().any(|(known, _)| *known == stream) {
            return Err(Error::argument("a capture is already announced on this stream"));
        }
        self.announced.push((stream, scope.clone()));
        Ok(())
    }

    pub(super) fn end(&mut self, stream: Stream) -> Result<()> {
        let index = self.announced.iter().position(|(known, _)| *known == stream);
        self.announced.swap_remove(index.ok_or_else(|| Error::argument("no capture is announced on this stream"))?);
        Ok(())
    }

    /// The scope for capture `id`, which `stream` is part of. The graph keeps it alive from now on.
    pub(super) fn scope(&mut self, id: u64, stream: Stream, streams: &dyn Streams) -> Result<Scope> {
        if let Some(token) = self.seen.iter().rev().find(|(known, _)| *known == id).and_then(|(_, scope)| scope.token())
        {
            return Ok(Scope(token));
        }
        let mut scope = Scope::new();
        for (origin, announced) in &self.announced {
            // SAFETY: an announced stream is alive until its capture ends.
            if unsafe { streams.capture(*origin) }? == Some(id) {
                scope = announced.clone();
            }
        }
        // SAFETY: the caller has just seen the stream capturing.
        unsafe { streams.keep_with_graph(stream, scope.0.clone()) }?;
        self.seen.retain(|(_, scope)| !scope.is_gone());
        self.seen.push((id, Watch::new(&scope.0)));
        Ok(scope)
    }
}
