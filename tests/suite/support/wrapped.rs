//! A provider that passes each call on to another, with a twist.

use std::ptr::NonNull;
use std::sync::Arc;
use umpool::{Clearing, Event, Keep, OwnedStream, Page, Pages, Provider, ProviderInfo, Result, Stream, Streams};

type Hook = Box<dyn Fn(&str, Option<Stream>) + Send + Sync>;

pub struct Wrapped {
    inner: Arc<dyn Provider>,
    waits: bool,
    hook: Hook,
}

struct Ignored(Box<dyn Event>);

/// Its events never make a stream wait. Tests that pass on it would prove nothing.
pub fn without_waits(inner: Arc<dyn Provider>) -> Arc<dyn Provider> {
    Arc::new(Wrapped { inner, waits: false, hook: Box::new(|_, _| ()) })
}

/// It runs `hook` as each call returns, with the call's name and stream.
pub fn hooked(
    inner: Arc<dyn Provider>,
    hook: impl Fn(&str, Option<Stream>) + Send + Sync + 'static,
) -> Arc<dyn Provider> {
    Arc::new(Wrapped { inner, waits: true, hook: Box::new(hook) })
}

impl Wrapped {
    fn after<T>(&self, name: &str, stream: Option<Stream>, result: T) -> T {
        (self.hook)(name, stream);
        result
    }
    fn its_pages(&self) -> &dyn Pages {
        self.inner.pages().unwrap()
    }
    fn its_streams(&self) -> &dyn Streams {
        self.inner.streams().unwrap()
    }
}

unsafe impl Provider for Wrapped {
    fn info(&self) -> &ProviderInfo {
        self.inner.info()
    }
    fn alloc(&self, size: usize, align: usize) -> Result<NonNull<u8>> {
        self.after("alloc", None, self.inner.alloc(size, align))
    }
    unsafe fn free(&self, ptr: NonNull<u8>, size: usize) -> Result<()> {
        self.after("free", None, unsafe { self.inner.free(ptr, size) })
    }
    unsafe fn copy(&self, to: NonNull<u8>, from: NonNull<u8>, len: usize) -> Result<()> {
        unsafe { self.inner.copy(to, from, len) }
    }
    fn pages(&self) -> Option<&dyn Pages> {
        self.inner.pages().map(|_| self as _)
    }
    fn streams(&self) -> Option<&dyn Streams> {
        Some(self)
    }
}

unsafe impl Pages for Wrapped {
    fn granularity(&self) -> usize {
        self.its_pages().granularity()
    }
    fn reserve(&self, size: usize) -> Result<NonNull<u8>> {
        self.its_pages().reserve(size)
    }
    unsafe fn unreserve(&self, at: NonNull<u8>, size: usize) -> Result<()> {
        unsafe { self.its_pages().unreserve(at, size) }
    }
    fn create(&self, size: usize) -> Result<Page> {
        self.after("create", None, self.its_pages().create(size))
    }
    unsafe fn destroy(&self, page: Page) -> Result<()> {
        self.after("destroy", None, unsafe { self.its_pages().destroy(page) })
    }
    unsafe fn map(&self, at: NonNull<u8>, pages: &[Page]) -> Result<()> {
        self.after("map", None, unsafe { self.its_pages().map(at, pages) })
    }
    unsafe fn unmap(&self, at: NonNull<u8>, pages: &[Page]) -> Result<()> {
        self.after("unmap", None, unsafe { self.its_pages().unmap(at, pages) })
    }
}

unsafe impl Streams for Wrapped {
    fn create(&self) -> Result<Arc<dyn OwnedStream>> {
        self.its_streams().create()
    }
    unsafe fn identify(&self, stream: Stream) -> Result<u64> {
        self.after("identify", Some(stream), unsafe { self.its_streams().identify(stream) })
    }
    unsafe fn record(&self, stream: Stream) -> Result<Box<dyn Event>> {
        let event = self.after("record", Some(stream), unsafe { self.its_streams().record(stream) })?;
        Ok(if self.waits { event } else { Box::new(Ignored(event)) })
    }
    unsafe fn is_idle(&self, stream: Stream) -> Result<bool> {
        unsafe { self.its_streams().is_idle(stream) }
    }
    unsafe fn capture(&self, stream: Stream) -> Result<Option<u64>> {
        self.after("capture", Some(stream), unsafe { self.its_streams().capture(stream) })
    }
    unsafe fn keep_with_graph(&self, stream: Stream, keep: Keep) -> Result<()> {
        unsafe { self.its_streams().keep_with_graph(stream, keep) }
    }
    fn resolve(&self, legacy: Stream) -> Result<Stream> {
        self.its_streams().resolve(legacy)
    }
    fn clearing(&self) -> Option<&dyn Clearing> {
        self.its_streams().clearing()
    }
    fn synchronize_all(&self) -> Result<()> {
        self.its_streams().synchronize_all()
    }
}

impl Event for Ignored {
    fn is_done(&self) -> Result<bool> {
        self.0.is_done()
    }
    fn synchronize(&self) -> Result<()> {
        self.0.synchronize()
    }
    unsafe fn order_before(&self, _stream: Stream) -> Result<()> {
        Ok(())
    }
}
