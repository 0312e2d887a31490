//! Parts of an SVM buffer, and copies between them. A use of a part is ordered like a use of the whole.

use super::block::at;
use super::buffer::SvmBuffer;
use crate::span::part_of;
use crate::{Error, Result};
use bytemuck::Pod;
use opencl3::command_queue::CommandQueue;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

/// Some of an [`SvmBuffer`]'s values, to read.
#[derive(Debug)]
pub struct SvmSlice<'a, T: Pod> {
    buffer: &'a SvmBuffer<T>,
    range: Range<usize>,
}

/// Some of an [`SvmBuffer`]'s values, to write.
#[derive(Debug)]
pub struct SvmSliceMut<'a, T: Pod> {
    buffer: &'a mut SvmBuffer<T>,
    range: Range<usize>,
}

impl<T: Pod> SvmBuffer<T> {
    /// The values in `range`, to read.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<SvmSlice<'_, T>> {
        Ok(SvmSlice { range: part_of(&(0..self.len()), range)?, buffer: self })
    }

    /// The values in `range`, to write.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<SvmSliceMut<'_, T>> {
        Ok(SvmSliceMut { range: part_of(&(0..self.len()), range)?, buffer: self })
    }

    /// Queues a copy from another buffer of the same length.
    pub fn copy_from(&mut self, queue: &Arc<CommandQueue>, from: &Self) -> Result<()> {
        self.slice_mut(..)?.copy_from(queue, &from.slice(..)?)
    }
}

impl<T: Pod> SvmSlice<'_, T> {
    /// The number of values.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether it has no values.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// A part of this part.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(Self { range: part_of(&self.range, range)?, buffer: self.buffer })
    }

    /// As [`SvmBuffer::on_read`].
    pub fn on_read(&self, queue: &Arc<CommandQueue>) -> Result<*const T> {
        Ok(self.buffer.on_read(queue)?.wrapping_add(self.range.start))
    }
}

impl<T: Pod> SvmSliceMut<'_, T> {
    /// The number of values.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether it has no values.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// A part of this part.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<SvmSliceMut<'_, T>> {
        Ok(SvmSliceMut { range: part_of(&self.range, range)?, buffer: self.buffer })
    }

    /// As [`SvmBuffer::on`].
    pub fn on(&mut self, queue: &Arc<CommandQueue>) -> Result<*mut T> {
        Ok(self.buffer.on(queue)?.wrapping_add(self.range.start))
    }

    /// Queues a copy of as many values from another buffer. The host does not wait.
    pub fn copy_from(&mut self, queue: &Arc<CommandQueue>, from: &SvmSlice<'_, T>) -> Result<()> {
        if from.len() != self.len() {
            return Err(Error::argument(format!("{} values cannot be copied to {}", from.len(), self.len())));
        }
        let source = at(from.buffer.read_on(queue)?, from.range.start);
        // SAFETY: the lengths are equal, and the borrows show that the buffers differ.
        unsafe { self.buffer.block().copy_in(self.range.start, source, from.len(), queue) }
    }
}
