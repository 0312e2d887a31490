//! Settings for the pools and providers of a name that are made later.

use crate::abi::{Outcome, given};
use crate::ctl::Value;
use std::sync::Mutex;
use umpool::concrete::lock_briefly;

/// By path, which starts with the name. They apply in this order.
pub struct Defaults(Mutex<Vec<(String, Value)>>);

pub static OF_POOLS: Defaults = Defaults(Mutex::new(Vec::new()));
pub static OF_PROVIDERS: Defaults = Defaults(Mutex::new(Vec::new()));

impl Defaults {
    pub fn set(&self, path: &str, value: Value) {
        let mut all = lock_briefly(&self.0);
        match all.iter_mut().find(|(own, _)| own == path) {
            Some((_, old)) => *old = value,
            None => all.push((path.into(), value)),
        }
    }

    pub fn get(&self, path: &str) -> Option<Value> {
        lock_briefly(&self.0).iter().find_map(|(own, value)| (own == path).then(|| value.clone()))
    }

    /// Those for a name, each with the rest of its path.
    pub fn named(&self, name: &[u8]) -> Outcome<Vec<(std::ffi::CString, Value)>> {
        crate::config::load();
        let all = lock_briefly(&self.0);
        let own = all
            .iter()
            .filter_map(|(path, value)| Some((path.as_bytes().strip_prefix(name)?.strip_prefix(b".")?, value)));
        own.map(|(path, value)| Ok((given(std::ffi::CString::new(path).ok())?, value.clone()))).collect()
    }
}
