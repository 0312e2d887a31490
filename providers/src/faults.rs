//! The gate through which driver calls pass, so that tests can fail any one of them.

/// Makes the driver call `name`, which gives 0 for success.
#[cfg(all(not(feature = "driver-faults"), any(feature = "cuda", feature = "opencl")))]
#[inline]
pub(crate) fn pass(_name: &'static str, call: impl FnOnce() -> i32) -> i32 {
    call()
}

#[cfg(feature = "driver-faults")]
pub use script::*;

#[cfg(feature = "driver-faults")]
mod script {
    use std::cell::RefCell;

    struct Script {
        fail: usize,
        code: i32,
        calls: Vec<(&'static str, bool)>,
    }

    thread_local!(static SCRIPT: RefCell<Option<Script>> = const { RefCell::new(None) });

    /// Runs `work`, answering this thread's driver call number `fail` with `code` instead of making it.
    /// Returns every call's name and whether it was made.
    pub fn with_fault(fail: usize, code: i32, work: impl FnOnce()) -> Vec<(&'static str, bool)> {
        SCRIPT.set(Some(Script { fail, code, calls: Vec::new() }));
        work();
        SCRIPT.take().map(|script| script.calls).unwrap_or_default()
    }

    /// Makes the driver call `name`, which gives 0 for success, unless it is the one to fail.
    pub fn pass(name: &'static str, call: impl FnOnce() -> i32) -> i32 {
        let injected = SCRIPT.try_with(|script| {
            let mut script = script.borrow_mut();
            let script = script.as_mut()?;
            let fails = script.calls.len() == script.fail;
            script.calls.push((name, !fails));
            fails.then_some(script.code)
        });
        injected.ok().flatten().unwrap_or_else(call)
    }
}
