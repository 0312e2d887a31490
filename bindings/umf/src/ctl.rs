//! The paths of `umfCtlGet`, `umfCtlSet` and `umfCtlExec`, as far as a pool or provider. Its table has the rest.

use crate::abi::{Arguments, Code, Outcome, call, fetch, given, require, status};
use crate::pool::{self, Pool};
use crate::properties::store;
use crate::provider::Provider;
use std::ffi::{CStr, c_char, c_int};
use std::ptr::with_exposed_provenance;
use umpool::concrete::lock_briefly;

const READ: c_int = 0;
pub const EXEC: c_int = 2;
const PROGRAMMATIC: c_int = 1;

unsafe extern "C" {
    fn umpool_ctl_next(arguments: Arguments) -> usize;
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

    pub fn word(&mut self) -> &'a str {
        let word = self.peek();
        self.path = &self.path[(word.len() + 1).min(self.path.count_bytes())..];
        word
    }

    /// The next word as a number, or the next argument if it is `{}`. Any other word stays.
    pub fn number(&mut self) -> Option<usize> {
        // SAFETY: each `{}` has an argument.
        let argument = (self.peek() == "{}").then(|| unsafe { umpool_ctl_next(self.arguments) });
        argument.or_else(|| self.peek().parse().ok()).inspect(|_| _ = self.word())
    }

    /// Answers a read. Nothing here can be written.
    pub fn give<T>(&self, value: T) -> Outcome {
        require(self.kind == READ && self.size >= size_of::<T>())?;
        // SAFETY: there is room.
        unsafe { store(self.value, value) }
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
    let string = |address| unsafe { CStr::from_ptr(with_exposed_provenance(address)) }.to_bytes();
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

#[unsafe(no_mangle)]
unsafe extern "C" fn umpool_ctl(kind: c_int, path: *const c_char, value: usize, size: usize, list: Arguments) -> Code {
    status(|| {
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
            ["umf", "pool" | "provider", "default"] | ["umf", "logger", _] => Err(Code::UNSUPPORTED),
            _ => Err(Code::NO_PATH),
        }
    })
}
