//! The messages between an opener and an exporter. Each request gets one reply.

use bytemuck::{Pod, Zeroable};
use umpool_providers::sharing::Form;

/// Holds the block for this connection, if it is still live, and describes it and its first piece.
pub(super) const OPEN: u32 = 1;
/// Describes one more piece of a block that is held.
pub(super) const PIECE: u32 = 2;
/// Asks whether the block is still live.
pub(super) const CHECK: u32 = 3;
/// Ends one `OPEN`.
pub(super) const CLOSE: u32 = 4;
/// Asks for the pulse's file. The first release answers `STALE`.
pub(super) const PULSE: u32 = 5;

pub(super) const DONE: u32 = 0;
pub(super) const STALE: u32 = 1;
pub(super) const FAILED: u32 = 2;
/// The code of a `DONE` for a block whose free will show in the pulse.
pub(super) const IS_WATCHED: i32 = 1;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Request {
    /// Comes back in the reply, so that one which came too late is passed over.
    pub number: u64,
    pub verb: u32,
    pub piece: u32,
    pub handle: [u8; 48],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Reply {
    pub number: u64,
    pub status: u32,
    /// The driver's or the OS's code, after `FAILED`.
    pub code: i32,
    /// The block's address in the exporter, and its offset in the first piece.
    pub address: u64,
    pub offset: u64,
    pub pieces: u64,
    pub piece_handle: u64,
    pub piece_size: u64,
    form: u32,
    page_size: u32,
    device: [u8; 16],
    chunk: [u8; 64],
}

impl Reply {
    pub(super) fn set_form(&mut self, form: Form) {
        match form {
            Form::File(page_size) => (self.form, self.page_size) = (0, page_size as u32),
            Form::CudaPages(device) => (self.form, self.device) = (1, device),
            Form::CudaChunk(device, chunk) => (self.form, self.device, self.chunk) = (2, device, chunk),
        }
    }

    pub(super) fn form(&self) -> Form {
        match self.form {
            0 => Form::File(self.page_size as usize),
            1 => Form::CudaPages(self.device),
            _ => Form::CudaChunk(self.device, self.chunk),
        }
    }
}
