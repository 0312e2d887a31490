//! Parts of a device buffer. A use of a part is ordered like a use of the whole.

use super::device::{DeviceBuffer, KernelArg};
use crate::Result;
use crate::span::part_of;
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop, sys::CUdeviceptr};
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

/// Some of a [`DeviceBuffer`]'s values, for copies and kernels that read them.
#[derive(Debug)]
pub struct DeviceView<'a, T> {
    buffer: &'a DeviceBuffer<T>,
    range: Range<usize>,
}

/// Some of a [`DeviceBuffer`]'s values, for copies and kernels that may write them.
#[derive(Debug)]
pub struct DeviceViewMut<'a, T> {
    buffer: &'a mut DeviceBuffer<T>,
    range: Range<usize>,
}

impl<T> DeviceBuffer<T> {
    /// The values in `range`, to read.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<DeviceView<'_, T>> {
        Ok(DeviceView { range: part_of(&(0..self.len()), range)?, buffer: self })
    }

    /// The values in `range`, to write.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<DeviceViewMut<'_, T>> {
        Ok(DeviceViewMut { range: part_of(&(0..self.len()), range)?, buffer: self })
    }
}

macro_rules! reading {
    ($($view:ident)+) => {$(
        impl<T> $view<'_, T> {
            /// As [`DeviceBuffer::on`].
            pub fn on<'a>(&'a self, stream: &'a CudaStream) -> KernelArg<'a> {
                self.buffer.on(stream).moved_by(self.offset())
            }

            /// A part of this part.
            pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<DeviceView<'_, T>> {
                Ok(DeviceView { range: part_of(&self.range, range)?, buffer: &*self.buffer })
            }

            fn offset(&self) -> usize {
                self.range.start * size_of::<T>()
            }
        }

        impl<T> DeviceSlice<T> for $view<'_, T> {
            fn len(&self) -> usize {
                self.range.len()
            }

            fn stream(&self) -> &Arc<CudaStream> {
                self.buffer.stream()
            }
        }

        impl<T> DevicePtr<T> for $view<'_, T> {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
                let (ptr, end) = self.buffer.device_ptr(stream);
                (ptr + self.offset() as CUdeviceptr, end)
            }
        }
    )+};
}

reading!(DeviceView DeviceViewMut);

impl<T> DeviceViewMut<'_, T> {
    /// As [`DeviceBuffer::on_mut`].
    pub fn on_mut<'a>(&'a mut self, stream: &'a CudaStream) -> KernelArg<'a> {
        let offset = self.offset();
        self.buffer.on_mut(stream).moved_by(offset)
    }

    /// A part of this part, to write.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<DeviceViewMut<'_, T>> {
        Ok(DeviceViewMut { range: part_of(&self.range, range)?, buffer: self.buffer })
    }
}

impl<T> DevicePtrMut<T> for DeviceViewMut<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        let (offset, (ptr, end)) = (self.offset(), self.buffer.device_ptr_mut(stream));
        (ptr + offset as CUdeviceptr, end)
    }
}
