//! The optional ability to handle physical pages apart from addresses.

use crate::Result;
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
