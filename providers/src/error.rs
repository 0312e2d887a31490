//! The one error type. Errors on allocation paths are built without allocating.

use crate::Bytes;
use std::{borrow::Cow, fmt};

/// The result of any umpool call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for programs that act on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The provider or the pool's limit refused the memory.
    OutOfMemory,
    /// A size, alignment or handle makes no sense.
    InvalidArgument,
    /// The pointer is not a live block of this pool.
    InvalidPointer,
    /// A setting, config file or trace is wrong.
    InvalidInput,
    /// This provider or pool cannot do that.
    Unsupported,
    /// A driver, device or peer process is missing.
    Unavailable,
    /// A driver or system call failed.
    Native,
    /// The pool was inherited through `fork` and its memory was not.
    Forked,
    /// A check found overlapping blocks or changed contents.
    Corruption,
    /// The pool is asleep.
    Asleep,
}

/// The state of a pool when it ran out, to tell a full device from fragmentation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// The size of the failed request.
    pub requested_bytes: usize,
    /// Bytes with callers.
    pub live_bytes: usize,
    /// Bytes taken from the provider.
    pub held_bytes: usize,
    /// The largest block that the pool could have given without growing.
    pub largest_free_bytes: usize,
    /// The pool's limit, if it has one.
    pub limit_bytes: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
enum Detail {
    None,
    Pointer(usize),
    Key(&'static str),
    OutOfMemory(OutOfMemory),
}

#[derive(Clone, Copy, Debug)]
struct Native {
    call: &'static str,
    name: &'static str,
    code: i32,
}

/// A failure, with the native call and code when there is one.
///
/// ```
/// # use umpool_providers::{Error, ErrorKind};
/// let error = Error::native(ErrorKind::OutOfMemory, "cuMemAlloc", 2, "CUDA_ERROR_OUT_OF_MEMORY");
/// assert_eq!(error.to_string(), "cuMemAlloc: CUDA_ERROR_OUT_OF_MEMORY (2)");
/// assert_eq!(error.native_code(), Some(2));
/// ```
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    text: Cow<'static, str>,
    native: Option<Native>,
    detail: Detail,
}

impl Error {
    /// An error with a message.
    #[cold]
    pub fn new(kind: ErrorKind, text: impl Into<Cow<'static, str>>) -> Self {
        Self { kind, text: text.into(), native: None, detail: Detail::None }
    }

    /// The failure of a driver or system call, with its code and the code's name.
    #[cold]
    pub fn native(kind: ErrorKind, call: &'static str, code: i32, name: &'static str) -> Self {
        Self { native: Some(Native { call, name, code }), ..Self::new(kind, "") }
    }

    /// Puts `context` in front of the message, keeping the kind and native code.
    #[must_use]
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        self.text = if self.text.is_empty() { context.to_string() } else { format!("{context}: {}", self.text) }.into();
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The driver's or the OS's own code.
    pub fn native_code(&self) -> Option<i32> {
        self.native.map(|native| native.code)
    }

    /// The pool's state, if a pool ran out of memory.
    pub fn out_of_memory(&self) -> Option<&OutOfMemory> {
        match &self.detail {
            Detail::OutOfMemory(state) => Some(state),
            _ => None,
        }
    }

    #[doc(hidden)]
    pub fn unsupported(text: &'static str) -> Self {
        Self::new(ErrorKind::Unsupported, text)
    }

    #[doc(hidden)]
    pub fn argument(text: impl Into<Cow<'static, str>>) -> Self {
        Self::new(ErrorKind::InvalidArgument, text)
    }

    #[doc(hidden)]
    pub fn input(text: impl Into<Cow<'static, str>>) -> Self {
        Self::new(ErrorKind::InvalidInput, text)
    }

    #[doc(hidden)]
    pub fn too_large() -> Self {
        Self::new(ErrorKind::OutOfMemory, "the size is larger than any address space")
    }

    #[doc(hidden)]
    #[cold]
    pub fn pointer(address: usize, why: &'static str) -> Self {
        Self { detail: Detail::Pointer(address), ..Self::new(ErrorKind::InvalidPointer, why) }
    }

    /// An error in one setting, which a config file reports at that key's line.
    #[doc(hidden)]
    pub fn setting(key: &'static str, why: impl fmt::Display) -> Self {
        Self { detail: Detail::Key(key), ..Self::input(format!("`{key}` {why}")) }
    }

    #[doc(hidden)]
    pub fn key(&self) -> Option<&'static str> {
        match self.detail {
            Detail::Key(key) => Some(key),
            _ => None,
        }
    }

    #[doc(hidden)]
    pub fn with_state(self, state: OutOfMemory) -> Self {
        Self { detail: Detail::OutOfMemory(state), ..self }
    }

    /// A call that reported success and gave nothing.
    pub(crate) fn null(call: &'static str) -> Self {
        Self::native(ErrorKind::Native, call, 0, "a null result beside success")
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.detail {
            Detail::Pointer(address) => write!(f, "{address:#x} ")?,
            Detail::OutOfMemory(state) => write!(f, "{state}: ")?,
            Detail::None | Detail::Key(_) => {}
        }
        f.write_str(&self.text)?;
        if let Some(Native { call, name, code }) = self.native {
            write!(f, "{}{call}: {name} ({code})", if self.text.is_empty() { "" } else { ": " })?;
        }
        Ok(())
    }
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "out of memory: asked for {}, with {} live, {} held, a largest free block of {} and ",
            Bytes(self.requested_bytes),
            Bytes(self.live_bytes),
            Bytes(self.held_bytes),
            Bytes(self.largest_free_bytes),
        )?;
        match self.limit_bytes {
            Some(limit) => write!(f, "a limit of {}", Bytes(limit)),
            None => f.write_str("no limit"),
        }
    }
}

impl std::error::Error for Error {}
