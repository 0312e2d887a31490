//! Safe ownership of a block.

use crate::inside::Inside;
use crate::{Access, Error, IpcHandle, MemoryKind, Pool, Result, Stream};
use bytemuck::Pod;
use std::ops::{Deref, DerefMut};
use std::{fmt, ptr::NonNull, sync::Arc};

/// Owns a block of any kind of memory as `len` values of `T`, and keeps its pool alive.
///
/// Every method finishes its work before it returns. Work that you queue on [`as_ptr`](Self::as_ptr) must be done
/// before the buffer is used or dropped; the buffers of the interop modules see to that themselves.
///
/// ```
/// # use umpool::{Buffer, Platform, ProviderKind};
/// let pool = Platform::new(ProviderKind::Os)?.device_pool(0)?;
/// let mut buffer = Buffer::from_slice(&pool, &[1u32, 2, 3])?;
/// buffer.map()?[0] = 7;
/// assert_eq!(buffer.to_vec()?, [7, 2, 3]);
/// # Ok::<(), umpool::Error>(())
/// ```
pub struct Buffer<T: Pod = u8> {
    pool: Arc<dyn Pool>,
    ptr: NonNull<T>,
    len: usize,
    /// Stays set if a guard is forgotten, so that the next use can end the mapping.
    is_mapped: bool,
    align: usize,
    is_reserved: bool,
    /// A stream to free it on, which an interop buffer keeps alive.
    pub(crate) last_stream: Option<Stream>,
}

// SAFETY: the buffer owns its plain data, and pools are `Send` and `Sync`.
unsafe impl<T: Pod + Send> Send for Buffer<T> {}
// SAFETY: a shared buffer only reads.
unsafe impl<T: Pod + Sync> Sync for Buffer<T> {}

impl<T: Pod> Buffer<T> {
    /// Allocates `len` zeros.
    pub fn zeroed(pool: &Arc<dyn Pool>, len: usize) -> Result<Self> {
        Self::zeroed_aligned(pool, len, 0)
    }

    /// Allocates `len` zeros, aligned to at least `align`.
    pub fn zeroed_aligned(pool: &Arc<dyn Pool>, len: usize, align: usize) -> Result<Self> {
        let align = if align == 0 || align.is_power_of_two() { align.max(align_of::<T>()) } else { align };
        // SAFETY: the block is new, and zeroed.
        let mut buffer = unsafe { Self::own(pool, pool.alloc_zeroed(len, size_of::<T>(), align)?, len) };
        buffer.align = align;
        Ok(buffer)
    }

    /// An empty buffer with addresses for `max_len` values, which [`resize`](Self::resize) never moves.
    /// It needs a `stream` pool with pages.
    ///
    /// ```
    /// # use umpool::{Buffer, Config};
    /// let pool = Config::parse("providers.ram.kind = 'os'\npools.main.kind = 'stream'")?.open_pool("main")?;
    /// let mut cache = Buffer::<f32>::reserved(&pool, 1 << 32)?;
    /// let start = cache.as_ptr();
    /// cache.resize(1 << 20)?;
    /// assert_eq!((cache.as_ptr(), pool.stats().held_bytes), (start, 4 << 20));
    /// # Ok::<(), umpool::Error>(())
    /// ```
    pub fn reserved(pool: &Arc<dyn Pool>, max_len: usize) -> Result<Self> {
        // SAFETY: the block is new, and has no values.
        let mut buffer = unsafe { Self::own(pool, reserve::<T>(&**pool, max_len)?, 0) };
        buffer.is_reserved = true;
        Ok(buffer)
    }

    /// Changes the number of values. New ones are zeros. A large block of a `stream` pool is not copied, though its
    /// address may change. After an error it has the values that it had.
    pub fn resize(&mut self, len: usize) -> Result<()> {
        let ([old, new], block) = ([size_of_values::<T>(self.len)?, size_of_values::<T>(len)?], self.ptr.cast());
        self.require_awake().and_then(|()| self.unmap())?;
        // SAFETY: the block is this buffer's, and no work is pending on it. New bytes are written before they count.
        unsafe {
            match self.is_reserved {
                true => self.pool.resize_reserved(block, new)?,
                false => self.ptr = self.pool.realloc(block, new, self.align)?.cast(),
            }
            if new > old {
                self.pool.provider().zero(self.start_of(self.len, 0)?, new - old)?;
            }
        }
        self.len = len;
        Ok(())
    }

    /// Whoever sends a pool to sleep answers for its use meanwhile. This turns the likeliest slip into an error.
    fn require_awake(&self) -> Result<()> {
        self.pool.inside().map_or(Ok(()), Inside::require_awake)
    }

    /// # Safety
    /// The block is the caller's, from that pool, and fits the values. None is read before it is written.
    pub(crate) unsafe fn own(pool: &Arc<dyn Pool>, block: NonNull<u8>, len: usize) -> Self {
        Self {
            pool: pool.clone(),
            ptr: block.cast(),
            len,
            is_mapped: false,
            align: align_of::<T>(),
            is_reserved: false,
            last_stream: None,
        }
    }

    /// Allocates a copy of `values`.
    pub fn from_slice(pool: &Arc<dyn Pool>, values: &[T]) -> Result<Self> {
        let block = pool.alloc(size_of_val(values), align_of::<T>())?;
        // SAFETY: the block is new, and is written next.
        let mut buffer = unsafe { Self::own(pool, block, values.len()) };
        buffer.write(0, values)?;
        Ok(buffer)
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no values.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The pool that it came from.
    pub fn pool(&self) -> &Arc<dyn Pool> {
        &self.pool
    }

    /// The block's address, which the host may be unable to touch.
    pub fn as_ptr(&self) -> NonNull<T> {
        self.ptr
    }

    fn start_of(&self, start: usize, count: usize) -> Result<NonNull<u8>> {
        self.require_awake()?;
        if start.checked_add(count).is_none_or(|end| end > self.len) {
            return Err(Error::argument(format!(
                "{count} values from {start} pass the end of a buffer of {}",
                self.len
            )));
        }
        Ok(self.ptr.map_addr(|address| address.saturating_add(start * size_of::<T>())).cast())
    }

    /// Copies `values` in, from index `start` on.
    pub fn write(&mut self, start: usize, values: &[T]) -> Result<()> {
        self.unmap()?;
        // SAFETY: the range lies in the block, which is borrowed exclusively.
        unsafe { self.pool.provider().write(self.start_of(start, values.len())?, bytes_of(values)) }
    }

    /// Fills `values` with those from index `start` on.
    pub fn read(&self, start: usize, values: &mut [T]) -> Result<()> {
        let (from, size) = (self.start_of(start, values.len())?, size_of_val(values));
        // SAFETY: any bytes are a `T`. The range lies in the block and is initialised, and a mapped block is host memory.
        unsafe {
            let to = std::slice::from_raw_parts_mut(values.as_mut_ptr().cast::<u8>(), size);
            if self.is_mapped {
                to.as_mut_ptr().copy_from_nonoverlapping(from.as_ptr(), size);
                return Ok(());
            }
            self.pool.provider().read(to, from)
        }
    }

    /// Copies every value to the host.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut values = Vec::new();
        values
            .try_reserve_exact(self.len)
            .map_err(|_| Error::new(crate::ErrorKind::OutOfMemory, "the host has no room"))?;
        values.resize(self.len, T::zeroed());
        self.read(0, &mut values)?;
        Ok(values)
    }

    /// A handle with which another process can open these values. It goes stale when the buffer is dropped.
    pub fn export(&self) -> Result<IpcHandle> {
        IpcHandle::of_range(&self.pool, self.ptr.cast(), self.len * size_of::<T>())
    }

    /// Lends the values to the host as a slice. This works for private OS memory and for SVM.
    ///
    /// It refuses CUDA's pinned and managed memory, because safe code can start an asynchronous copy on a slice of
    /// those; and shared memory, which another process can change.
    pub fn map(&mut self) -> Result<Mapped<'_, T>> {
        let info = self.pool.provider().info();
        let is_private = matches!(info.memory, MemoryKind::System | MemoryKind::Coarse | MemoryKind::Fine);
        if !is_private || !matches!(info.access, Access::Direct | Access::Mapped) {
            return Err(Error::unsupported("this memory cannot be lent as a slice; use read and write"));
        }
        self.require_awake()?;
        if !self.is_mapped {
            // SAFETY: the range is the block, which is borrowed exclusively.
            unsafe { self.pool.provider().map(self.ptr.cast(), self.len * size_of::<T>()) }?;
            self.is_mapped = true;
        }
        Ok(Mapped(self))
    }

    pub(crate) fn unmap(&mut self) -> Result<()> {
        if self.is_mapped {
            // SAFETY: the block is mapped, and `&mut self` shows that no slice of it is left.
            unsafe { self.pool.provider().unmap(self.ptr.cast()) }?;
            self.is_mapped = false;
        }
        Ok(())
    }
}

pub(crate) fn size_of_values<T>(len: usize) -> Result<usize> {
    len.checked_mul(size_of::<T>()).ok_or_else(Error::too_large)
}

/// An empty reserved block for values of `T`.
pub(crate) fn reserve<T>(pool: &dyn Pool, max_len: usize) -> Result<NonNull<u8>> {
    // Pages are at least this large.
    if align_of::<T>() > 64 << 10 {
        return Err(Error::argument("a reserved buffer's values can be aligned to at most 64 KiB"));
    }
    pool.alloc_reserved(0, size_of_values::<T>(max_len)?)
}

fn bytes_of<T: Pod>(values: &[T]) -> &[u8] {
    bytemuck::try_cast_slice(values).unwrap_or_default()
}

impl<T: Pod> Drop for Buffer<T> {
    fn drop(&mut self) {
        let mut release = || {
            // A block that stays mapped is left live, so that nobody else gets it so.
            self.unmap()?;
            // SAFETY: the block is this buffer's, and only `last_stream` may have work pending on it.
            unsafe {
                match self.last_stream {
                    Some(stream) => self.pool.free_async(self.ptr.cast(), stream),
                    None => self.pool.free(self.ptr.cast()),
                }
            }
        };
        if let Err(error) = release().or_else(|_| release()) {
            log::error!("a buffer could not be freed: {error}");
        }
    }
}

impl<T: Pod> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} values at {:p} from a {:?}", self.len, self.ptr, self.pool)
    }
}

/// A buffer's values, lent to the host until this is dropped.
pub struct Mapped<'a, T: Pod>(&'a mut Buffer<T>);

impl<T: Pod> Deref for Mapped<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the block is mapped, aligned and initialised, and the guard borrows it exclusively.
        unsafe { NonNull::slice_from_raw_parts(self.0.ptr, self.0.len).as_ref() }
    }
}

impl<T: Pod> DerefMut for Mapped<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`.
        unsafe { NonNull::slice_from_raw_parts(self.0.ptr, self.0.len).as_mut() }
    }
}

impl<T: Pod> Drop for Mapped<'_, T> {
    fn drop(&mut self) {
        // After a failure the buffer tries again, and reports it then.
        let _ = self.0.unmap();
    }
}
