//! A provider whose events never make a stream wait. Tests that pass on it would prove nothing.

use std::ptr::NonNull;
use std::sync::Arc;
use umpool::{Event, Keep, OwnedStream, Pages, Provider, ProviderInfo, Result, Stream, Streams};

pub struct WithoutWaits(pub Arc<dyn Provider>);
struct Ignored(Box<dyn Event>);

impl WithoutWaits {
    fn inner(&self) -> &dyn Streams {
        self.0.streams().unwrap()
    }
}

unsafe impl Provider for WithoutWaits {
    fn info(&self) -> &ProviderInfo {
        self.0.info()
    }
    fn alloc(&self, size: usize, align: usize) -> Result<NonNull<u8>> {
        self.0.alloc(size, align)
    }
    unsafe fn free(&self, ptr: NonNull<u8>, size: usize) -> Result<()> {
        unsafe { self.0.free(ptr, size) }
    }
    fn pages(&self) -> Option<&dyn Pages> {
        self.0.pages()
    }
    fn streams(&self) -> Option<&dyn Streams> {
        Some(self)
    }
}

unsafe impl Streams for WithoutWaits {
    fn create(&self) -> Result<Arc<dyn OwnedStream>> {
        self.inner().create()
    }
    unsafe fn identify(&self, stream: Stream) -> Result<u64> {
        unsafe { self.inner().identify(stream) }
    }
    unsafe fn record(&self, stream: Stream) -> Result<Box<dyn Event>> {
        Ok(Box::new(Ignored(unsafe { self.inner().record(stream) }?)))
    }
    unsafe fn capture(&self, stream: Stream) -> Result<Option<u64>> {
        unsafe { self.inner().capture(stream) }
    }
    unsafe fn keep_with_graph(&self, stream: Stream, keep: Keep) -> Result<()> {
        unsafe { self.inner().keep_with_graph(stream, keep) }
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
