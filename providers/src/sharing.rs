//! The ability to let another process map memory. `umpool::IpcHandle` is the public way to it.

use crate::{Page, Result, lock};
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Mutex;

/// How an importer maps the pieces.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    /// Each piece's handle is an offset in a file. They are multiples of the given page size.
    File(usize),
    /// Each piece is a page of the CUDA device with this UUID.
    CudaPages([u8; 16]),
    /// One chunk of that device, with its `CUipcMemHandle`.
    CudaChunk([u8; 16], [u8; 64]),
}

/// What lies behind a range of addresses.
#[derive(Clone, Debug)]
pub struct Layout {
    /// How to map it.
    pub form: Form,
    /// Where the range starts in the first piece.
    pub offset: usize,
    /// Side by side, they hold the range.
    pub pieces: Vec<Page>,
}

/// Tells another process how to map this provider's memory.
pub trait Sharing: Send + Sync {
    /// Describes a range of live memory.
    fn locate(&self, address: usize, len: usize) -> Result<Layout>;

    /// A descriptor for a piece from `locate`, unless the form needs none.
    ///
    /// # Safety
    /// The range that was located is still live.
    unsafe fn descriptor(&self, form: Form, piece: Page) -> Result<Option<OwnedFd>>;
}

/// Gives each piece in turn, so that one descriptor is open at a time.
pub type Pieces<'a> = &'a mut dyn Iterator<Item = Result<(Page, Option<OwnedFd>)>>;

/// The page at each address where a provider has mapped one.
#[derive(Default)]
pub(crate) struct Mappings(Mutex<BTreeMap<usize, Page>>);

fn side_by_side(at: NonNull<u8>, pages: &[Page]) -> impl Iterator<Item = (usize, Page)> {
    pages.iter().scan(at.addr().get(), |next, &page| Some((std::mem::replace(next, *next + page.size), page)))
}

impl Mappings {
    pub(crate) fn insert(&self, at: NonNull<u8>, pages: &[Page]) {
        lock(&self.0).extend(side_by_side(at, pages));
    }

    pub(crate) fn remove(&self, at: NonNull<u8>, pages: &[Page]) {
        let mut mappings = lock(&self.0);
        side_by_side(at, pages).for_each(|(address, _)| _ = mappings.remove(&address));
    }

    /// Every page, with its address.
    #[cfg(feature = "cuda")]
    pub(crate) fn all(&self) -> Vec<(usize, Page)> {
        lock(&self.0).iter().map(|(&address, &page)| (address, page)).collect()
    }

    /// The pages under a range, and its offset in the first. `None` if any of it is not on a page.
    pub(crate) fn under(&self, address: usize, len: usize) -> Option<(usize, Vec<Page>)> {
        let mappings = lock(&self.0);
        let (&start, _) = mappings.range(..=address).next_back()?;
        let (mut pages, mut end) = (Vec::new(), start);
        while end < address.checked_add(len.max(1))? {
            pages.push(*mappings.get(&end).inspect(|page| end += page.size)?);
        }
        Some((address - start, pages))
    }
}
