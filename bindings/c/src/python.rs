//! Python's stacks, for traces with call sites.
//!
//! No Python code runs here: it could take a signal, or be compiled by PyTorch. As in PyTorch's own history, the
//! allocating thread waits for the interpreter's lock, with none of ours held.

use std::ffi::{CString, c_char, c_int, c_ulong, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{LazyLock, OnceLock};

const MOST_FRAMES: usize = 128;

type Object = *mut c_void;

macro_rules! interface {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)+) => {
        #[allow(non_snake_case)]
        struct Python { $($name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)+ }

        static PYTHON: LazyLock<Option<Python>> = LazyLock::new(|| Some(Python { $($name: {
            let name = CString::new(stringify!($name)).ok()?;
            // SAFETY: the result is null, or the function of Python's stable interface that has this type.
            unsafe {
                let found = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
                std::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn($($argument),*) $(-> $result)?>>(found)?
            }
        },)+ }));
    };
}

interface! {
    fn PyGILState_GetThisThreadState() -> Object;
    fn PyGILState_Ensure() -> c_int;
    fn PyGILState_Release(c_int);
    fn PyErr_Fetch(*mut Object, *mut Object, *mut Object);
    fn PyErr_Restore(Object, Object, Object);
    fn PyThread_get_thread_ident() -> c_ulong;
    fn PyThreadState_GetFrame(Object) -> Object;
    fn PyFrame_GetBack(Object) -> Object;
    fn PyFrame_GetCode(Object) -> Object;
    fn PyFrame_GetLineNumber(Object) -> c_int;
    fn PyObject_GetAttr(Object, Object) -> Object;
    fn PyObject_GetItem(Object, Object) -> Object;
    fn PyObject_CallNoArgs(Object) -> Object;
    fn PySys_GetObject(*const c_char) -> Object;
    fn PyLong_FromUnsignedLong(c_ulong) -> Object;
    fn PyUnicode_InternFromString(*const c_char) -> Object;
    fn PyUnicode_AsUTF8AndSize(Object, *mut isize) -> *const u8;
    fn Py_DecRef(Object);
}

/// It is off before the interpreter ends, since a thread that asks for its lock after that is killed.
static IS_ON: AtomicBool = AtomicBool::new(false);
static UNDER_WAY: AtomicUsize = AtomicUsize::new(0);
/// The last thread to allocate that had frames.
static LAST_CALLER: AtomicU64 = AtomicU64::new(0);

/// A reference, which is used and dropped only under the interpreter's lock.
struct Owned<'a>(&'a Python, Object);

impl Drop for Owned<'_> {
    fn drop(&mut self) {
        // SAFETY: the reference is ours, and the lock is held.
        unsafe { (self.0.Py_DecRef)(self.1) };
    }
}

impl Python {
    fn own(&self, object: Object) -> Option<Owned<'_>> {
        (!object.is_null()).then(|| Owned(self, object))
    }

    /// A thread of PyTorch's backward pass has no frames, and works for the one that waits in `backward`.
    ///
    /// # Safety
    /// `state` is the calling thread's, which holds the lock.
    unsafe fn top_frame(&self, state: Object) -> Option<Owned<'_>> {
        // SAFETY: the caller's promise. `PySys_GetObject` alone lends its result.
        unsafe {
            if let Some(frame) = self.own((self.PyThreadState_GetFrame)(state)) {
                LAST_CALLER.store((self.PyThread_get_thread_ident)(), SeqCst);
                return Some(frame);
            }
            let list = Some((self.PySys_GetObject)(c"_current_frames".as_ptr())).filter(|list| !list.is_null())?;
            let frames = self.own((self.PyObject_CallNoArgs)(list))?;
            let caller = self.own((self.PyLong_FromUnsignedLong)(LAST_CALLER.load(SeqCst)))?;
            self.own((self.PyObject_GetItem)(frames.1, caller.1))
        }
    }

    /// # Safety
    /// As for `top_frame`.
    unsafe fn stack(&self, state: Object) -> Option<Vec<u8>> {
        static KEYS: OnceLock<[usize; 2]> = OnceLock::new();
        let mut text = Vec::with_capacity(4096);
        // SAFETY: the caller's promise. Each object is of the type that its call takes, and a text lives as its owner does.
        unsafe {
            let intern = |key: &std::ffi::CStr| (self.PyUnicode_InternFromString)(key.as_ptr()).expose_provenance();
            let keys = KEYS.get_or_init(|| [c"co_filename", c"co_name"].map(intern));
            let add = |text: &mut Vec<u8>, code: &Owned<'_>, key: usize| {
                let key = std::ptr::with_exposed_provenance_mut(key);
                let (name, mut len) = (self.own((self.PyObject_GetAttr)(code.1, key))?, 0);
                let start = (self.PyUnicode_AsUTF8AndSize)(name.1, &mut len);
                let name =
                    if start.is_null() || len == 0 { b"?" } else { std::slice::from_raw_parts(start, len as usize) };
                text.extend(name.iter().map(|&byte| byte.max(1)).chain([0]));
                Some(())
            };
            let top = self.top_frame(state).filter(|_| !keys.contains(&0));
            for frame in std::iter::successors(top, |frame| self.own((self.PyFrame_GetBack)(frame.1))).take(MOST_FRAMES)
            {
                let code = self.own((self.PyFrame_GetCode)(frame.1))?;
                add(&mut text, &code, keys[0])?;
                std::io::Write::write_fmt(&mut text, format_args!("{}\0", (self.PyFrame_GetLineNumber)(frame.1)))
                    .ok()?;
                add(&mut text, &code, keys[1])?;
            }
        }
        Some(text).filter(|text| !text.is_empty())
    }
}

fn stack() -> Option<Vec<u8>> {
    UNDER_WAY.fetch_add(1, SeqCst);
    // SAFETY: the interpreter lasts while this call counts, and all else runs under its lock. A pending exception is kept.
    let text = PYTHON.as_ref().filter(|_| IS_ON.load(SeqCst)).and_then(|python| unsafe {
        let state = Some((python.PyGILState_GetThisThreadState)()).filter(|state| !state.is_null())?;
        let (lock, [mut kind, mut value, mut place]) = ((python.PyGILState_Ensure)(), [null_mut(); 3]);
        (python.PyErr_Fetch)(&mut kind, &mut value, &mut place);
        let text = python.stack(state);
        (python.PyErr_Restore)(kind, value, place);
        (python.PyGILState_Release)(lock);
        text
    });
    UNDER_WAY.fetch_sub(1, SeqCst);
    text
}

/// For the Python package alone, which calls it without the interpreter's lock.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_private_python_stacks(is_on: bool) {
    IS_ON.store(is_on, SeqCst);
    api::FOREIGN_STACK.get_or_init(|| stack);
    // A forked child may count a thread that it does not have.
    for _ in (0..1000).take_while(|_| !is_on && UNDER_WAY.load(SeqCst) > 0) {
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}
