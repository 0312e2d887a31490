//! Graph capture, and the calls that spoil one. A capture has one stream, and takes no work.

use crate::*;
use std::cell::Cell;
use std::collections::HashMap;

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

type Destructor = unsafe extern "C" fn(usize);

thread_local!(static MODE: Cell<u32> = const { Cell::new(GLOBAL) });

struct Capture {
    graph: Handle,
    mode: u32,
    is_spoilt: bool,
}

#[derive(Default)]
pub struct Graphs {
    /// By stream.
    captures: HashMap<Handle, Capture>,
    /// The user objects that each graph has retained.
    retained: HashMap<Handle, Vec<Handle>>,
    /// Each one's data, destructor and count of references.
    objects: HashMap<Handle, (usize, Destructor, u32)>,
}

impl Graphs {
    fn release(&mut self, object: Handle) -> Result {
        let (data, destroy, count) = self.objects.remove(&object).ok_or(INVALID_VALUE)?;
        if count > 1 {
            self.objects.insert(object, (data, destroy, count - 1));
        } else {
            // SAFETY: the program gave both. If it calls the driver, which it must not, that hangs.
            unsafe { destroy(data) };
        }
        Ok(())
    }

    fn destroy(&mut self, graph: Handle) -> Result {
        self.retained.remove(&graph).ok_or(INVALID_VALUE)?.into_iter().try_for_each(|object| self.release(object))
    }
}

impl Driver {
    fn captures_where(&self, is_hit: impl Fn(&Self, Handle) -> bool) -> Vec<Handle> {
        self.graphs.captures.keys().copied().filter(|&stream| is_hit(self, stream)).collect()
    }

    /// Fails with `code` if there are any.
    fn spoil(&mut self, streams: Vec<Handle>, code: i32) -> Result {
        streams
            .iter()
            .for_each(|stream| _ = self.graphs.captures.entry(*stream).and_modify(|hit| hit.is_spoilt = true));
        if streams.is_empty() { Ok(()) } else { Err(code) }
    }

    /// The capturing streams that `stream` would wait for, if it is a legacy one.
    fn tied_to(&self, stream: Handle) -> Vec<Handle> {
        self.captures_where(|Self { streams, .. }, other| {
            streams.is_legacy(stream)
                && streams.is_blocking(other)
                && streams.context_of(other) == streams.context_of(stream)
        })
    }

    /// The stream, for a call that is allowed while it captures.
    pub fn usable_stream(&mut self, handle: Handle) -> Result<Handle> {
        let stream = self.stream(handle)?;
        self.spoil(self.tied_to(stream), STREAM_CAPTURE_IMPLICIT).map(|()| stream)
    }

    /// The stream, for a call that is not.
    pub fn eager_stream(&mut self, handle: Handle) -> Result<Handle> {
        let stream = self.usable_stream(handle)?;
        self.spoil(self.captures_where(|_, other| other == stream), STREAM_CAPTURE_UNSUPPORTED).map(|()| stream)
    }

    /// For a call that a capture in the global mode forbids on every thread that is not relaxed.
    pub fn unless_strict(&mut self) -> Result {
        let is_hit = |driver: &Self, stream| MODE.get() != RELAXED && driver.graphs.captures[&stream].mode == GLOBAL;
        self.spoil(self.captures_where(is_hit), STREAM_CAPTURE_UNSUPPORTED)
    }

    /// For a call that waits for a whole context, which no mode allows.
    pub fn unless_capturing_in(&mut self, context: Handle) -> Result {
        let is_hit = |driver: &Self, stream| driver.contexts.covers(context, driver.streams.context_of(stream));
        self.spoil(self.captures_where(is_hit), STREAM_CAPTURE_UNSUPPORTED)
    }

    fn begin_capture(&mut self, handle: Handle, mode: u32) -> Result {
        let (stream, graph) = (self.stream(handle)?, self.new_handle());
        if self.streams.is_legacy(stream) {
            return Err(STREAM_CAPTURE_UNSUPPORTED);
        } else if self.graphs.captures.contains_key(&stream) {
            return Err(ILLEGAL_STATE);
        }
        self.graphs.captures.insert(stream, Capture { graph, mode, is_spoilt: false });
        self.graphs.retained.insert(graph, Vec::new());
        Ok(())
    }

    fn end_capture(&mut self, handle: Handle, out: Out<'_, Handle>) -> Result {
        let stream = self.stream(handle)?;
        match self.graphs.captures.remove(&stream).ok_or(ILLEGAL_STATE)? {
            Capture { graph, is_spoilt: true, .. } => self.graphs.destroy(graph).and(Err(STREAM_CAPTURE_INVALIDATED)),
            Capture { graph, .. } => put(out, graph),
        }
    }

    /// The capture's status and graph. Asking spoils nothing.
    pub fn status(&mut self, handle: Handle) -> Result<(u32, Handle)> {
        let stream = self.stream(handle)?;
        self.tied_to(stream).is_empty().then_some(()).ok_or(STREAM_CAPTURE_IMPLICIT)?;
        Ok(self.graphs.captures.get(&stream).map_or((0, 0), |capture| (1 + capture.is_spoilt as u32, capture.graph)))
    }
}

calls! {
    fn cuThreadExchangeStreamCaptureMode(_driver, mode: Option<&mut u32>) {
        mode.map(|mode| *mode = MODE.replace(*mode)).ok_or(INVALID_VALUE)
    }

    fn cuStreamBeginCapture_v2(driver, handle: Handle, mode: u32) {
        driver.begin_capture(handle, mode)
    }

    fn cuStreamBeginCapture_v2_ptsz(driver, handle: Handle, mode: u32) {
        driver.begin_capture(per_thread(handle), mode)
    }

    fn cuStreamEndCapture(driver, handle: Handle, out: Out<'_, Handle>) {
        driver.end_capture(handle, out)
    }

    fn cuStreamEndCapture_ptsz(driver, handle: Handle, out: Out<'_, Handle>) {
        driver.end_capture(per_thread(handle), out)
    }

    fn cuStreamIsCapturing(driver, handle: Handle, out: Out<'_, u32>) {
        put(out, driver.status(handle)?.0)
    }

    fn cuStreamGetCaptureInfo_v2(driver, handle: Handle, status: Out<'_, u32>, id: Out<'_, u64>, graph: Out<'_, Handle>) {
        let found = driver.status(handle)?;
        let _ = (put(id, found.1 as u64), put(graph, found.1));
        put(status, found.0)
    }

    fn cuGraphDestroy(driver, graph: Handle) {
        driver.graphs.destroy(graph)
    }

    fn cuUserObjectCreate(driver, out: Out<'_, Handle>, data: usize, destroy: Destructor, count: u32) {
        let object = driver.new_handle();
        driver.graphs.objects.insert(object, (data, destroy, count));
        put(out, object)
    }

    fn cuUserObjectRelease(driver, object: Handle, count: u32) {
        (0..count).try_for_each(|_| driver.graphs.release(object))
    }

    fn cuGraphRetainUserObject(driver, graph: Handle, object: Handle, count: u32) {
        driver.graphs.objects.get_mut(&object).ok_or(INVALID_VALUE)?.2 += count;
        driver.graphs.retained.get_mut(&graph).ok_or(INVALID_VALUE)?.extend((0..count).map(|_| object));
        Ok(())
    }
}
