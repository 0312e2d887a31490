//! The paths of `umfCtlGet`, `umfCtlSet` and `umfCtlExec`, as far as a pool or provider. Its table has the rest.

use crate::abi::{Arguments, Code, Control, Outcome, address, array, call, fetch, given, pointer, require, status};
use crate::defaults::{self, Defaults};
use crate::pool::{self, Pool};
use crate::properties::store;
use crate::provider::Provider;
use crate::{config, logger};
use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::with_exposed_provenance;
use umpool::concrete::lock_briefly;

const READ: c_int = 0;
pub const WRITE: c_int = 1;
pub const EXEC: c_int = 2;
const PROGRAMMATIC: c_int = 1;
const CONFIG: c_int = 2;

unsafe extern "C" {
    fn umpool_ctl_next(arguments: Arguments) -> usize;
    fn umpool_ctl_send(
        entry: Control<usize>,
        state: usize,
        source: c_int,
        path: *const c_char,
        value: usize,
        size: usize,
        kind: c_int,
        ...
    ) -> Code;
}

/// What is written to a path: a program's bytes, or a string from the environment.
#[derive(Clone)]
pub struct Value {
    bytes: Vec<u8>,
    source: c_int,
}

impl Value {
    pub fn text(text: &str) -> Self {
        Self { bytes: [text.as_bytes(), &[0]].concat(), source: CONFIG }
    }

    pub fn string(&self) -> CString {
        CString::new(self.bytes.split(|&byte| byte == 0).next().unwrap_or_default()).unwrap_or_default()
    }

    /// An unsigned number of the size of `T`, which is at most 8 bytes.
    pub fn number<T>(&self) -> Outcome<usize> {
        if self.source == CONFIG {
            return given(self.string().to_str().ok().and_then(|text| text.parse().ok()));
        }
        Ok(given(self.bytes.get(..size_of::<T>()))?.iter().rev().fold(0, |high, &byte| high << 8 | usize::from(byte)))
    }
}

/// Sends a new pool or provider the defaults for its name, whatever it makes of them, and then `post_initialize`.
///
/// # Safety
/// The entry and the state are of one table, and `name` is 0 or a string.
pub unsafe fn welcome(
    entry: Option<Control<usize>>,
    state: usize,
    (defaults, name): (&Defaults, usize),
    expects_post_initialize: bool,
) -> Outcome {
    let Some(entry) = entry else { return Ok(()) };
    // SAFETY: the caller's promise. A value is a copy, which the table may write to.
    unsafe {
        for (path, Value { mut bytes, source }) in defaults.named(if name == 0 { b"" } else { string(name) })? {
            umpool_ctl_send(entry, state, source, path.as_ptr(), address(bytes.as_mut_ptr()), bytes.len(), WRITE);
        }
        let send = || umpool_ctl_send(entry, state, PROGRAMMATIC, c"post_initialize".as_ptr(), 0, 0, EXEC);
        expects_post_initialize.then(send).filter(|&code| code != Code::NO_PATH).map_or(Ok(()), Code::check)
    }
}

/// # Safety
/// There is a string at that address, which outlives the result.
unsafe fn string<'a>(address: usize) -> &'a [u8] {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(with_exposed_provenance(address)) }.to_bytes()
}

/// One call, and the part of its path that is left.
pub struct Query<'a> {
    pub kind: c_int,
    path: &'a CStr,
    value: usize,
    size: usize,
    arguments: Arguments,
}

impl<'a> Query<'a> {
    /// # Safety
    /// `path` is null or a string, `value` is null or has `size` bytes, and each `{}` has an argument.
    pub unsafe fn new(
        kind: c_int,
        path: *const c_char,
        value: usize,
        size: usize,
        arguments: Arguments,
    ) -> Outcome<Self> {
        require(!path.is_null())?;
        // SAFETY: the caller's promise.
        Ok(Self { kind, path: unsafe { CStr::from_ptr(path) }, value, size, arguments })
    }

    pub fn rest(&self) -> &'a str {
        self.path.to_str().unwrap_or_default()
    }

    fn peek(&self) -> &'a str {
        self.rest().split('.').next().unwrap_or_default()
    }

    fn skip(&mut self) -> &'a str {
        let word = self.peek();
        self.path = &self.path[(word.len() + 1).min(self.path.count_bytes())..];
        word
    }

    /// The next word, or the next argument as a string if it is `{}`.
    pub fn word(&mut self) -> &'a str {
        if self.peek() != "{}" {
            return self.skip();
        }
        // SAFETY: where a path has a name, its argument is a string.
        self.pointer().ok().and_then(|address| str::from_utf8(unsafe { string(address) }).ok()).unwrap_or_default()
    }

    /// All the words that are left.
    pub fn leaf(&mut self) -> String {
        std::iter::from_fn(|| (!self.rest().is_empty()).then(|| self.word())).collect::<Vec<_>>().join(".")
    }

    /// The next word as a number, or the next argument if it is `{}`. Any other word stays.
    pub fn number(&mut self) -> Option<usize> {
        // SAFETY: each `{}` has an argument.
        let argument = (self.peek() == "{}").then(|| unsafe { umpool_ctl_next(self.arguments) });
        argument.or_else(|| self.peek().parse().ok()).inspect(|_| _ = self.skip())
    }

    /// Answers a read.
    pub fn give<T>(&self, value: T) -> Outcome {
        require(self.kind == READ && self.size >= size_of::<T>())?;
        // SAFETY: there is room.
        unsafe { store(self.value, value) }
    }

    pub fn give_bytes(&self, bytes: &[u8]) -> Outcome {
        require(self.kind == READ && self.size >= bytes.len())?;
        // SAFETY: there is room.
        pointer(self.value).map(|to| unsafe { to.as_ptr().copy_from(bytes.as_ptr(), bytes.len()) })
    }

    /// What a write has brought.
    fn take(&self) -> Outcome<Value> {
        require(self.kind == WRITE)?;
        // SAFETY: the value has that many bytes.
        Ok(Value { bytes: unsafe { array(with_exposed_provenance(self.value), self.size) }?, source: PROGRAMMATIC })
    }

    /// Only a pointer that was passed for `{}` can be a handle or a string.
    fn pointer(&mut self) -> Outcome<usize> {
        given((self.peek() == "{}").then(|| self.number()).flatten().filter(|&address| address != 0))
    }
}

/// Hands what is left of a query to a pool's or provider's table.
macro_rules! pass {
    ($query:ident to $owner:ident) => {{
        let Query { kind, path, value, size, arguments } = $query;
        given($owner.ops.ctl).or(Err(Code::NO_PATH))?;
        call!($owner.ctl(PROGRAMMATIC, path.as_ptr(), value, size, kind, arguments))
    }};
}

fn of_pool(query: Query, pool: &Pool) -> Outcome {
    if query.rest() == "stats.alloc_count" { query.give(pool.live_blocks()) } else { pass!(query to pool) }
}

fn by_name(mut query: Query) -> Outcome {
    // SAFETY: names are strings.
    let string = |address| unsafe { string(address) };
    let name = if query.peek() == "{}" { string(query.pointer()?) } else { query.word().as_bytes() };
    let has_name = |pool: &&Pool| fetch(|out| call!(pool.name(out))).is_ok_and(|own| own != 0 && string(own) == name);
    // No pool can be destroyed meanwhile.
    let all = lock_briefly(&pool::ALL);
    // SAFETY: the listed pools are alive.
    let named: Vec<_> = all.iter().filter_map(|&handle| unsafe { Pool::at(handle) }.ok()).filter(has_name).collect();
    if query.rest() == "count" && !named.is_empty() {
        return query.give(named.len());
    }
    let index = given(query.number().or((named.len() == 1).then_some(0)))?;
    of_pool(query, given(named.get(index))?)
}

fn of_defaults(query: Query, defaults: &Defaults) -> Outcome {
    match query.kind {
        _ if query.rest().contains("{}") => Err(Code::UNSUPPORTED),
        READ => query.give_bytes(&defaults.get(query.rest()).ok_or(Code::NO_PATH)?.bytes),
        WRITE => query.take().map(|value| defaults.set(query.rest(), value)),
        _ => Ok(()),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umpool_ctl(kind: c_int, path: *const c_char, value: usize, size: usize, list: Arguments) -> Code {
    status(|| {
        config::load();
        require((value == 0) == (size == 0) && (value != 0 || kind == EXEC))?;
        // SAFETY: the caller's promise.
        let mut query = unsafe { Query::new(kind, path, value, size, list) }?;
        match [(); 3].map(|()| query.word()) {
            ["umf", "pool", "by_handle"] => {
                // SAFETY: the caller's promise.
                let pool = unsafe { Pool::at(query.pointer()?) }?;
                of_pool(query, pool)
            }
            ["umf", "pool", "by_name"] => by_name(query),
            ["umf", "provider", "by_handle"] => {
                // SAFETY: the caller's promise.
                let provider = unsafe { &*with_exposed_provenance::<Provider>(query.pointer()?) };
                pass!(query to provider)
            }
            ["umf", "pool", "default"] => of_defaults(query, &defaults::OF_POOLS),
            ["umf", "provider", "default"] => of_defaults(query, &defaults::OF_PROVIDERS),
            ["umf", "logger", key] if kind == READ => logger::get(key, &query),
            ["umf", "logger", key] => logger::set(key, &query.take()?),
            _ => Err(Code::NO_PATH),
        }
    })
}
