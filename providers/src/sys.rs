//! The OS calls that providers and pools make. Nothing here uses the global allocator.

use crate::{Error, ErrorKind, Result, checker};
use std::ffi::{CStr, c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU32;

/// The size of a huge page, and of a device page.
pub const HUGE_PAGE: usize = 2 << 20;
const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;
const ANONYMOUS: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;

/// The error for a failed system call.
pub fn io_error(call: &'static str, error: &std::io::Error) -> Error {
    macro_rules! names {
        ($code:expr; $($name:ident)+) => { match $code { $(libc::$name => stringify!($name),)+ _ => "errno" } };
    }
    let code = error.raw_os_error().unwrap_or(0);
    let name = names!(code; ENOMEM ENOSPC EINVAL EPERM EACCES ENOENT EMFILE ENFILE ENOSYS EFBIG EAGAIN EBADF EIO
        EEXIST EISDIR ENOTDIR EROFS EDQUOT ENODEV EOPNOTSUPP EPIPE ECONNREFUSED ECONNRESET);
    let full = matches!(code, libc::ENOMEM | libc::ENOSPC | libc::EFBIG | libc::EDQUOT);
    Error::native(if full { ErrorKind::OutOfMemory } else { ErrorKind::Native }, call, code, name)
}

fn check(call: &'static str, status: impl Into<i64>) -> Result<()> {
    if status.into() < 0 { Err(io_error(call, &std::io::Error::last_os_error())) } else { Ok(()) }
}

/// # Safety
/// With `MAP_FIXED`, the caller owns the addresses.
unsafe fn mmap(
    at: *mut u8,
    len: usize,
    protection: c_int,
    flags: c_int,
    fd: c_int,
    offset: u64,
) -> Result<NonNull<u8>> {
    // SAFETY: only a fixed mapping can replace anything, and the caller owns those addresses.
    let mapped = unsafe { libc::mmap(at.cast(), len, protection, flags, fd, offset as libc::off_t) };
    check("mmap", if mapped == libc::MAP_FAILED { -1 } else { 0 })?;
    NonNull::new(mapped.cast()).ok_or_else(|| Error::null("mmap"))
}

/// Maps more than asked and cuts off the ends. `unit` is the alignment that the kernel gives anyway.
fn map_aligned(len: usize, align: usize, unit: usize, protection: c_int, flags: c_int) -> Result<NonNull<u8>> {
    let len = len.checked_next_multiple_of(unit).ok_or_else(Error::too_large)?;
    let slack = align.max(unit) - unit;
    let padded = len.checked_add(slack).ok_or_else(Error::too_large)?;
    // SAFETY: the mapping is new, and the two ends that are unmapped lie inside it.
    unsafe {
        let base = mmap(ptr::null_mut(), padded, protection, flags, -1, 0)?;
        let head = base.addr().get().wrapping_neg() % align;
        for (start, len) in [(base, head), (base.add(head + len), slack - head)] {
            if len > 0 {
                // A failure leaves untouched addresses behind, and no memory.
                let _ = unmap(start, len);
            }
        }
        Ok(base.add(head))
    }
}

/// Maps zeroed private memory.
pub fn map(len: usize, align: usize) -> Result<NonNull<u8>> {
    map_aligned(len, align, page_size(), READ_WRITE, ANONYMOUS)
}

/// The same for bulk data: on huge pages if there are any, and left out of a forked child.
pub fn map_bulk(len: usize) -> Result<NonNull<u8>> {
    let start = map(len, HUGE_PAGE)?;
    advise_huge(start, len, true);
    // SAFETY: this advice changes nothing in this process.
    unsafe { libc::madvise(start.as_ptr().cast(), len, libc::MADV_DONTFORK) };
    Ok(start)
}

/// Maps zeroed private memory from the reserved huge pages.
pub fn map_huge(len: usize, align: usize) -> Result<NonNull<u8>> {
    map_aligned(len, align, HUGE_PAGE, READ_WRITE, ANONYMOUS | libc::MAP_HUGETLB | libc::MAP_HUGE_2MB)
}

/// Reserves addresses that fault when touched.
pub fn reserve(len: usize, align: usize) -> Result<NonNull<u8>> {
    map_aligned(len, align, page_size(), libc::PROT_NONE, ANONYMOUS | libc::MAP_NORESERVE)
}

/// Turns mapped addresses back into reserved ones.
///
/// # Safety
/// The caller owns the addresses, and nothing uses them.
pub unsafe fn decommit(at: NonNull<u8>, len: usize) -> Result<()> {
    let flags = ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_FIXED;
    checker::allow(at.addr().get(), len, true);
    // SAFETY: the caller's promise.
    unsafe { mmap(at.as_ptr(), len, libc::PROT_NONE, flags, -1, 0).map(drop) }
}

/// Maps part of a file, shared, over reserved addresses.
///
/// # Safety
/// The caller owns the addresses, and nothing uses them.
pub unsafe fn map_file(at: NonNull<u8>, len: usize, file: BorrowedFd<'_>, offset: u64) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        mmap(at.as_ptr(), len, READ_WRITE, libc::MAP_SHARED | libc::MAP_FIXED, file.as_raw_fd(), offset).map(drop)
    }
}

/// Maps part of a file, copy-on-write, in place of what is there.
///
/// # Safety
/// The caller owns the addresses, and whoever uses them expects the file's contents.
pub unsafe fn map_file_privately(at: NonNull<u8>, len: usize, file: BorrowedFd<'_>, offset: u64) -> Result<()> {
    let flags = libc::MAP_PRIVATE | libc::MAP_NORESERVE | libc::MAP_FIXED;
    // SAFETY: the caller's promise.
    unsafe { mmap(at.as_ptr(), len, READ_WRITE, flags, file.as_raw_fd(), offset).map(drop) }
}

/// Unmaps addresses.
///
/// # Safety
/// The caller owns the addresses, and nothing uses them.
pub unsafe fn unmap(at: NonNull<u8>, len: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    check("munmap", unsafe { libc::munmap(at.as_ptr().cast(), len) })
}

/// Changes what may be done with pages.
///
/// # Safety
/// The caller owns the pages, and nothing relies on their present rights.
pub unsafe fn protect(at: NonNull<u8>, len: usize, rights: c_int) -> Result<()> {
    // SAFETY: the caller's promise.
    check("mprotect", unsafe { libc::mprotect(at.as_ptr().cast(), len, rights) })
}

/// Changes a private mapping's size, in place or by moving it over a reservation of the new size.
///
/// # Safety
/// The caller owns both, and nothing uses them meanwhile.
pub unsafe fn remap(at: NonNull<u8>, old: usize, new: usize, to: Option<NonNull<u8>>) -> Result<NonNull<u8>> {
    let (flags, to) = to.map_or((0, at), |to| (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, to));
    // SAFETY: the caller's promise.
    let moved = unsafe { libc::mremap(at.as_ptr().cast(), old, new, flags, to.as_ptr()) };
    check("mremap", if moved == libc::MAP_FAILED { -1 } else { 0 }).map(|()| to)
}

/// Drops the physical memory behind pages that no other process has, which then read as zeros.
///
/// # Safety
/// The caller owns the pages and needs nothing in them.
pub unsafe fn purge(at: NonNull<u8>, len: usize, may_be_of_a_file: bool) -> Result<()> {
    // SAFETY: the caller's promise.
    let advise = |advice| check("madvise", unsafe { libc::madvise(at.as_ptr().cast(), len, advice) });
    match may_be_of_a_file.then(|| advise(libc::MADV_REMOVE)) {
        Some(Err(error)) if error.native_code() != Some(libc::EINVAL) => Err(error),
        Some(Ok(())) => Ok(()),
        _ => advise(libc::MADV_DONTNEED),
    }
}

/// Makes writable pages resident. A kernel before 5.14 ignores it.
pub fn populate(at: NonNull<u8>, len: usize) {
    // SAFETY: this advice changes no contents.
    unsafe { libc::madvise(at.as_ptr().cast(), len, libc::MADV_POPULATE_WRITE) };
}

/// Asks for or against transparent huge pages. A kernel without them ignores it.
pub fn advise_huge(at: NonNull<u8>, len: usize, huge: bool) {
    let advice = if huge { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE };
    // SAFETY: this advice changes no contents.
    unsafe { libc::madvise(at.as_ptr().cast(), len, advice) };
}

/// Sets the NUMA policy of a mapping.
pub fn bind(at: NonNull<u8>, len: usize, mode: c_int, nodes: &[u64]) -> Result<()> {
    // SAFETY: the kernel reads one bit less than it is told of, and a policy changes no contents.
    check("mbind", unsafe {
        libc::syscall(libc::SYS_mbind, at.as_ptr(), len, mode, nodes.as_ptr(), nodes.len() * 64 + 1, 0)
    })
}

/// Creates an empty file in memory, with no name on any file system.
pub fn memory_file(name: &CStr, huge: bool) -> Result<OwnedFd> {
    let flags = libc::MFD_CLOEXEC | if huge { libc::MFD_HUGETLB | libc::MFD_HUGE_2MB } else { 0 };
    // SAFETY: the name is a C string.
    let fd = unsafe { libc::memfd_create(name.as_ptr(), flags) };
    check("memfd_create", fd)?;
    // SAFETY: the descriptor is new.
    let file = unsafe { OwnedFd::from_raw_fd(fd) };
    // SAFETY: it touches no memory.
    check("fchmod", unsafe { libc::fchmod(fd, 0o600) }).map(|()| file)
}

/// Runs calls that write to a pipe or lengthen a file. Where they would raise `SIGPIPE` or `SIGXFSZ`, they only fail.
pub fn without_signals<T>(work: impl FnOnce() -> std::io::Result<T>) -> std::io::Result<T> {
    // SAFETY: zeros are empty sets. Only this thread's mask changes, and it is put back.
    unsafe {
        let [mut both, mut mask, mut earlier, mut raised]: [libc::sigset_t; 4] = std::mem::zeroed();
        libc::sigaddset(&mut both, libc::SIGPIPE);
        libc::sigaddset(&mut both, libc::SIGXFSZ);
        libc::pthread_sigmask(libc::SIG_BLOCK, &both, &mut mask);
        libc::sigpending(&mut earlier);
        let result = work();
        let signal = match result.as_ref().err().and_then(std::io::Error::raw_os_error) {
            Some(libc::EPIPE) => Some(libc::SIGPIPE),
            Some(libc::EFBIG) => Some(libc::SIGXFSZ),
            _ => None,
        };
        // One that was waiting already is the program's own.
        if let Some(signal) = signal.filter(|&signal| libc::sigismember(&earlier, signal) == 0) {
            libc::sigaddset(&mut raised, signal);
            libc::sigtimedwait(&raised, ptr::null_mut(), &libc::timespec { tv_sec: 0, tv_nsec: 0 });
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &mask, ptr::null_mut());
        result
    }
}

/// Standard error, with no lock, no allocation and no signal.
pub struct Stderr;

impl std::io::Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        // SAFETY: that many bytes are read.
        let write = || unsafe { libc::write(libc::STDERR_FILENO, bytes.as_ptr().cast(), bytes.len()) };
        without_signals(|| write().try_into().map_err(|_| std::io::Error::last_os_error()))
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// Opens a file for writing, and empties it. The standard library would allocate for a long path.
pub fn create(path: &CStr) -> std::io::Result<std::fs::File> {
    // SAFETY: the path is a C string.
    match unsafe { libc::open(path.as_ptr(), libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC | libc::O_CLOEXEC, 0o666) }
    {
        ..0 => Err(std::io::Error::last_os_error()),
        // SAFETY: the descriptor is new.
        fd => Ok(unsafe { std::fs::File::from_raw_fd(fd) }),
    }
}

/// Drops the storage behind part of a file, which then reads as zeros.
pub fn punch(file: BorrowedFd<'_>, offset: u64, len: usize) -> Result<()> {
    let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
    // SAFETY: no pointer is passed.
    check("fallocate", unsafe { libc::fallocate(file.as_raw_fd(), mode, offset as libc::off_t, len as libc::off_t) })
}

/// Sets storage aside for part of a file, which grows if need be.
pub fn claim(file: BorrowedFd<'_>, offset: u64, len: usize) -> Result<()> {
    // SAFETY: it touches no memory.
    let claim = || match unsafe { libc::posix_fallocate(file.as_raw_fd(), offset as libc::off_t, len as libc::off_t) } {
        0 => Ok(()),
        code => Err(std::io::Error::from_raw_os_error(code)),
    };
    without_signals(claim).map_err(|error| io_error("posix_fallocate", &error))
}

/// The bytes that are free on a file's file system, or `None` if it does not say.
pub fn free_space(file: BorrowedFd<'_>) -> Option<usize> {
    // SAFETY: all zeros is a valid `statvfs`, which the call overwrites.
    let about = unsafe {
        let mut about: libc::statvfs = std::mem::zeroed();
        (libc::fstatvfs(file.as_raw_fd(), &mut about) == 0 && about.f_blocks > 0).then_some(about)
    };
    about.map(|about| (about.f_bavail as usize).saturating_mul(about.f_frsize as usize))
}

/// The size of an ordinary page.
pub fn page_size() -> usize {
    // SAFETY: no pointer is passed.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Makes glibc give large blocks back when they are freed. By default it learns to keep those of up to 32 MiB.
pub fn keep_c_heap_lean() {
    #[cfg(target_env = "gnu")]
    // SAFETY: no pointer is passed, and the value is glibc's own first one.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
    }
}

/// The machine's physical memory in bytes.
pub fn total_memory() -> usize {
    // SAFETY: no pointer is passed.
    unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) as usize * page_size() }
}

/// How many more bytes of addresses `ulimit -v`, or Valgrind, allows; `None` if there is no such limit.
pub fn spare_addresses() -> Option<usize> {
    const UNDER_VALGRIND: usize = 32 << 30;
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: `limit` is writable.
    unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut limit) };
    let by_limit = (limit.rlim_cur != libc::RLIM_INFINITY).then(|| {
        let sizes = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
        let used_pages = sizes.split(' ').next().and_then(|pages| pages.parse().ok()).unwrap_or(0usize);
        (limit.rlim_cur as usize).saturating_sub(used_pages * page_size())
    });
    by_limit.or_else(|| checker::is_under_valgrind().then_some(UNDER_VALGRIND))
}

/// The number of processors online.
pub fn processors() -> usize {
    // SAFETY: no pointer is passed.
    unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN).max(1) as usize }
}

/// Milliseconds from a cheap monotonic clock that ticks every few of them.
pub fn coarse_millis() -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut now) };
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}

/// A number above 0 that no other running thread has.
#[cfg(not(target_arch = "x86_64"))]
pub fn thread_pointer() -> usize {
    // SAFETY: this has no conditions.
    unsafe { libc::pthread_self() as usize }
}

/// The kernel's number for the calling thread.
pub fn thread_id() -> u32 {
    // SAFETY: no pointer is passed.
    unsafe { libc::syscall(libc::SYS_gettid) as u32 }
}

/// Puts the calling thread's number in a word, and has the kernel take it out when the thread ends in any way. This
/// replaces the thread's list of robust mutexes. If the kernel cannot, the word stays as it is.
pub fn mark_at_thread_exit(word: &'static AtomicU32) {
    // The kernel's `robust_list_head`, and then the list's one entry, which leads back to it. Neither is ever freed.
    let list = Box::leak(Box::new([0usize; 4]));
    let (head, entry) = (list.as_mut_ptr().expose_provenance(), (&raw const list[3]).addr());
    *list = [entry, word.as_ptr().expose_provenance().wrapping_sub(entry), 0, head];
    // SAFETY: the list and the word last for ever.
    if unsafe { libc::syscall(libc::SYS_set_robust_list, list.as_ptr(), 3 * size_of::<usize>()) } == 0 {
        word.store(thread_id(), std::sync::atomic::Ordering::SeqCst);
    }
}

/// Whether a thread has called `mark_at_thread_exit` on the word, and has not ended.
pub fn is_thread_alive(word: &AtomicU32) -> bool {
    const THREAD_BITS: u32 = 0x3fff_ffff;
    word.load(std::sync::atomic::Ordering::SeqCst) & THREAD_BITS != 0
}

/// Sleeps until `wake_one`, or for at most that long, unless the word has another value.
pub fn sleep_while(word: &AtomicU32, value: u32, most: std::time::Duration) {
    let time = libc::timespec { tv_sec: most.as_secs() as _, tv_nsec: most.subsec_nanos() as _ };
    // SAFETY: the kernel only reads both.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG, value, &time) };
}

/// Wakes one thread that sleeps on the word.
pub fn wake_one(word: &AtomicU32) {
    // SAFETY: the address is only a key.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG, 1) };
}

fn membarrier(command: c_int) -> bool {
    // SAFETY: no pointer is passed.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

/// Prepares [`fence_all_threads`], and says whether it will work.
pub fn enable_process_fence() -> bool {
    membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) && fence_all_threads()
}

/// Makes every running thread of this process pass a full memory fence.
pub fn fence_all_threads() -> bool {
    membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED)
}

/// Registers a handler that runs when the process exits.
pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler is a safe function.
    unsafe { libc::atexit(handler) };
}

/// Starts a thread that is never joined. This one call does use the global allocator.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<std::thread::Thread> {
    let started = std::thread::Builder::new().name(name.into()).spawn(work);
    started.map(|handle| handle.thread().clone()).map_err(|error| io_error("pthread_create", &error))
}

/// Starts a detached thread that takes no signal, and says whether it has. It uses no Rust allocation.
pub fn spawn_quietly(name: &CStr, work: fn()) -> bool {
    extern "C" fn start(work: *mut c_void) -> *mut c_void {
        // SAFETY: it is the function from below.
        unsafe { std::mem::transmute::<*mut c_void, fn()>(work)() };
        ptr::null_mut()
    }
    // SAFETY: zeros are valid for the plain C types, which the calls then fill. A new thread inherits the mask.
    unsafe {
        let (mut all, mut old, mut thread) = (std::mem::zeroed(), std::mem::zeroed(), 0);
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut old);
        let has_started = libc::pthread_create(&mut thread, ptr::null(), start, work as *mut c_void) == 0;
        libc::pthread_sigmask(libc::SIG_SETMASK, &old, ptr::null_mut());
        has_started.then(|| (libc::pthread_setname_np(thread, name.as_ptr()), libc::pthread_detach(thread))).is_some()
    }
}

/// Reads a variable of the environment, unless it is missing or empty. It takes no lock.
pub fn variable<T>(name: &CStr, read: impl FnOnce(&CStr) -> T) -> Option<T> {
    // SAFETY: the result is null or a C string. Whoever changes the environment vouches that nobody is reading it.
    let value = unsafe { NonNull::new(libc::getenv(name.as_ptr())).map(|value| CStr::from_ptr(value.as_ptr())) };
    value.filter(|value| !value.is_empty()).map(read)
}

/// Writes one short line to standard error.
pub fn complain(text: std::fmt::Arguments<'_>) {
    let mut line = std::io::Cursor::new([0; 1024]);
    let _ = std::io::Write::write_fmt(&mut line, format_args!("umpool: {text}\n"));
    let _ = std::io::Write::write(&mut Stderr, &line.get_ref()[..line.position() as usize]);
}

/// A word for each thread, and a function that gets it when the thread exits, after Rust's own thread-local destructors.
/// Unlike a thread-local variable in a shared library, reading it never calls `malloc`.
#[derive(Clone, Copy)]
pub struct ExitHook(libc::pthread_key_t);

impl ExitHook {
    /// Registers `hook`, which runs on each thread that has set its word.
    pub fn new(hook: extern "C" fn(*mut c_void)) -> Option<Self> {
        let mut key = 0;
        // SAFETY: `key` is writable.
        (unsafe { libc::pthread_key_create(&mut key, Some(hook)) } == 0).then_some(Self(key))
    }

    /// Sets the calling thread's word. The hook runs for it unless that is 0.
    pub fn set(self, word: usize) -> bool {
        // SAFETY: the key is never deleted, and the value is never read through.
        unsafe { libc::pthread_setspecific(self.0, ptr::with_exposed_provenance(word)) == 0 }
    }

    /// The calling thread's word, which is null again by the time that the hook runs.
    #[inline]
    pub fn get(self) -> *mut c_void {
        // SAFETY: the key is never deleted.
        unsafe { libc::pthread_getspecific(self.0) }
    }
}

/// Hints that the processor will soon use this address. It reads nothing, and never faults.
#[inline(always)]
pub fn warm(_address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has this instruction, and any address is allowed.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address as *const i8)
    };
}
