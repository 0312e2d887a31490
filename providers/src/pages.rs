//! The optional ability to handle physical pages apart from addresses.

use crate::{Error, Result};
use std::ptr::NonNull;

/// A piece of physical memory. It maps whole, at any number of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Page {
    /// The provider's name for the page.
    pub handle: u64,
    /// Its size in bytes.
    pub size: usize,
}

/// Reserves addresses, creates pages, and maps one onto the other.
///
/// # Safety
///
/// Live pages share no bytes, reservations share no addresses, and a call that fails changes nothing.
pub unsafe trait Pages: Send + Sync {
    /// Sizes and addresses are multiples of this power of two, which is at least 64 KiB.
    fn granularity(&self) -> usize;

    /// How many more bytes of pages could be created right now, if that is known. It is only a hint.
    fn available(&self) -> Option<usize> {
        None
    }

    /// Reserves addresses with nothing behind them.
    fn reserve(&self, size: usize) -> Result<NonNull<u8>>;

    /// Ends a reservation.
    ///
    /// # Safety
    /// The arguments are those of one `reserve`, and nothing is mapped there.
    unsafe fn unreserve(&self, at: NonNull<u8>, size: usize) -> Result<()>;

    /// Creates a page.
    fn create(&self, size: usize) -> Result<Page>;

    /// Creates a page in the host's memory, which maps beside the others. A pool's `overflow` needs this.
    fn create_on_host(&self, _size: usize) -> Result<Page> {
        Err(Error::unsupported("this provider has no host pages to overflow to"))
    }

    /// A hint that these mapped bytes are used through other addresses from now on. It changes no contents.
    ///
    /// # Safety
    /// The bytes are mapped pages of this provider.
    #[doc(hidden)]
    unsafe fn rest(&self, _at: NonNull<u8>, _len: usize) {}

    /// Destroys a page.
    ///
    /// # Safety
    /// The page is live and mapped nowhere.
    unsafe fn destroy(&self, page: Page) -> Result<()>;

    /// Maps `pages` side by side from `at`, readable and writable.
    ///
    /// # Safety
    /// The pages are live, and the addresses are reserved and unmapped.
    unsafe fn map(&self, at: NonNull<u8>, pages: &[Page]) -> Result<()>;

    /// Unmaps `pages` from `at`. This does not wait for the device.
    ///
    /// # Safety
    /// The pages are mapped there, and all work that used those addresses is done.
    unsafe fn unmap(&self, at: NonNull<u8>, pages: &[Page]) -> Result<()>;
}
