//! Runs a test on the fake driver, and makes a program's own calls to it.

use std::ffi::{CStr, c_char};
use std::process::Command;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use umpool::{MemoryKind, Pool, PoolKind, PoolParams, ProviderKind, ProviderParams, Stream};

pub const MIB: usize = 1 << 20;
pub type Context = usize;

/// Makes a driver call whose arguments are all words, and gives its code.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        unsafe {
            let symbol = cudarc::driver::sys::culib().get::<unsafe extern "C" fn($(call!(@ $argument)),*) -> i32>(stringify!($name));
            symbol.unwrap()($($argument as usize),*)
        }
    };
    (@ $argument:expr) => { usize };
}

/// Like `call`, for one that must succeed. It gives the value that the call writes to `out`.
macro_rules! get {
    (|$out:ident| $name:ident($($argument:expr),*)) => {{
        let mut value = Default::default();
        let $out = &raw mut value;
        assert_eq!(call!($name($($argument),*)), 0, stringify!($name));
        value
    }};
}

struct Logger;
static LOGGED: Mutex<Vec<String>> = Mutex::new(Vec::new());

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }
    fn log(&self, record: &log::Record) {
        LOGGED.lock().unwrap().push(record.args().to_string());
    }
    fn flush(&self) {}
}

/// The warnings and errors since the last call.
pub fn logged() -> Vec<String> {
    std::mem::take(&mut LOGGED.lock().unwrap())
}

/// Runs the calling test again in a process of its own, where the fake is `libcuda`. Any violation fails it.
pub fn on_fake(devices: u32, peer_group: u32, test: impl FnOnce()) {
    let machine = format!("{devices}/{peer_group}");
    if let Ok(wanted) = std::env::var("UMPOOL_TEST_MACHINE") {
        if wanted == machine {
            log::set_logger(&Logger).map(|()| log::set_max_level(log::LevelFilter::Warn)).unwrap();
            test();
            assert_eq!(violations(), "");
        }
        return;
    }
    let (program, folder) = (std::env::current_exe().unwrap(), tempfile::tempdir().unwrap());
    for name in ["libcuda.so", "libcuda.so.1"] {
        std::os::unix::fs::symlink(program.with_file_name("libfake_cuda.so"), folder.path().join(name)).unwrap();
    }
    let output = Command::new(program)
        .args([std::thread::current().name().unwrap(), "--exact"])
        .envs([("FAKE_CUDA_DEVICES", devices), ("FAKE_CUDA_PEERS", peer_group)].map(|(name, n)| (name, n.to_string())))
        .env("LD_LIBRARY_PATH", folder.path())
        .env("UMPOOL_TEST_MACHINE", machine)
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}

pub fn violations() -> String {
    let text: usize = get!(|out| fakeViolations(out));
    unsafe { CStr::from_ptr(text as *const c_char) }.to_string_lossy().into()
}

pub fn every_kind() -> impl Iterator<Item = PoolParams> {
    PoolKind::ALL.iter().map(|&kind| PoolParams::new(kind))
}

pub fn stream_pool() -> PoolParams {
    PoolParams::new(PoolKind::Stream)
}

pub fn open(params: PoolParams, device: u32) -> Arc<dyn Pool> {
    open_on(params, device, MemoryKind::Device)
}

pub fn open_on(params: PoolParams, device: u32, memory: MemoryKind) -> Arc<dyn Pool> {
    params.build(ProviderParams::new(ProviderKind::Cuda).device(device).memory(memory).build().unwrap()).unwrap()
}

pub fn primary(device: u32) -> Context {
    get!(|out| cuDevicePrimaryCtxRetain(out, device))
}

pub fn second(device: u32) -> Context {
    let context = get!(|out| cuCtxCreate_v2(out, 0, device));
    assert_eq!(call!(cuCtxPopCurrent_v2(0)), 0);
    context
}

pub fn green(device: u32) -> Context {
    primary(device);
    get!(|out| fakeGreenCtxCreate(out, device))
}

pub fn destroy(context: Context) {
    assert_eq!(call!(cuCtxDestroy_v2(context)), 0);
}

/// Runs `work` with this context current, and checks that it still is afterwards.
pub fn within<T>(context: Context, work: impl FnOnce() -> T) -> T {
    assert_eq!(call!(cuCtxPushCurrent_v2(context)), 0);
    let (result, popped): (_, Context) = (work(), get!(|out| cuCtxPopCurrent_v2(out)));
    assert_eq!(popped, context);
    result
}

pub fn stream(context: Context, is_blocking: bool) -> Stream {
    let handle: usize = within(context, || get!(|out| cuStreamCreate(out, !is_blocking)));
    Stream::from_raw(handle as _)
}

/// Queues a kernel. It gives `false` if the stream's device cannot reach the bytes.
pub fn launch(stream: Stream, block: NonNull<u8>, len: usize) -> bool {
    let (mut work, block) = (0usize, block.as_ptr());
    let code = call!(fakeLaunch(stream.as_raw(), block, len, &raw mut work));
    assert!([0, 700].contains(&code), "{code}");
    code == 0
}

pub fn is_pending(block: NonNull<u8>, len: usize) -> bool {
    get!(|out| fakeIsPending(block.as_ptr(), len, out))
}

/// Whether all pending work on these addresses comes before the stream's next.
pub fn is_ordered(block: NonNull<u8>, len: usize, stream: Stream) -> bool {
    get!(|out| fakeIsOrdered(block.as_ptr(), len, stream.as_raw(), out))
}

/// The peers that have had access to a device's pages.
pub fn peers_of(device: u32) -> Vec<u32> {
    let mask: u32 = get!(|out| fakePeers(device, out));
    (0..16).filter(|peer| mask >> peer & 1 != 0).collect()
}

/// Captures in the global mode while `work` runs. Gives the graph, unless the capture was spoilt.
pub fn capture(stream: Stream, work: impl FnOnce()) -> Option<usize> {
    assert_eq!(call!(cuStreamBeginCapture_v2(stream.as_raw(), 0)), 0);
    work();
    let mut graph = 0usize;
    (call!(cuStreamEndCapture(stream.as_raw(), &raw mut graph)) == 0).then_some(graph)
}

#[track_caller]
pub fn assert_empties(pool: &Arc<dyn Pool>) {
    pool.trim(0).unwrap();
    assert_eq!((pool.stats().held_bytes, violations()), (0, String::new()), "{pool:?}");
}
