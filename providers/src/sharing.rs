//! The ability to let another process map memory. `umpool::IpcHandle` is the public way to it.

use crate::{Error, Keep, Page, Provider, Result, lock};
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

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

/// Another process's pieces, mapped side by side until this is dropped.
pub struct Import {
    /// Where the first piece is.
    pub address: usize,
    /// Reads and writes that kind of memory.
    pub provider: Arc<dyn Provider>,
    /// Unmaps it.
    pub mapping: Option<Keep>,
}

/// Maps pieces of `reach` bytes in all. `own_address` is where they are already, if they are this process's own.
#[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
pub fn import(form: Form, reach: usize, own_address: Option<usize>, pieces: Pieces<'_>) -> Result<Import> {
    match form {
        // Even a process's own file is mapped again, so that two Rust objects never share an address.
        Form::File(page_size) => crate::os::import(page_size, reach, pieces),
        #[cfg(feature = "cuda")]
        Form::CudaPages(uuid) | Form::CudaChunk(uuid, _) => crate::cuda::import(uuid, form, reach, own_address, pieces),
        #[cfg(not(feature = "cuda"))]
        _ => Err(crate::device::left_out(crate::ProviderKind::Cuda)),
    }
}

pub(crate) fn mismatch() -> Error {
    Error::argument("the exporter's pieces do not match the handle")
}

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
