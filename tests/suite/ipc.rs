//! Blocks shared with real, separate processes.

use crate::support::*;
use std::io::{BufRead, BufReader, Lines, Write};
use std::os::unix::{fs::PermissionsExt, process::CommandExt};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use umpool::{
    Buffer, Config, ErrorKind, IpcBlock, IpcHandle, Pool, PoolAllocator, ProviderKind, ProviderParams, Stream,
};

const SHARED: &str = "providers.ram = { kind = 'os', shared = true }\n[pools.main]\n";

/// The other process: this test program again, obeying one line at a time.
struct Peer(Child, Lines<BufReader<ChildStdout>>);

fn sum(block: &IpcBlock) -> umpool::Result<String> {
    let mut bytes = vec![0; block.size()];
    block.read(0, &mut bytes).map(|()| crc32fast::hash(&bytes).to_string())
}

fn obey() {
    let (mut open, mut own) = (Vec::<IpcBlock>::new(), Vec::new());
    for line in std::io::stdin().lines().map(Result::unwrap) {
        let answer = match line.split_once(' ').unwrap_or((&line, "")) {
            ("open", handle) => handle
                .parse::<IpcHandle>()
                .unwrap()
                .open()
                .map(|block| open.push(block))
                .and_then(|()| sum(&open[open.len() - 1])),
            ("sum", _) => sum(&open[0]),
            ("write", text) => open[0].write(open[0].size() - text.len(), text.as_bytes()).map(|()| "done".into()),
            ("close", _) => Ok(open.drain(..).count().to_string()),
            ("user", _) => Ok(unsafe { libc::setuid(65534) }.to_string()),
            ("fork", _) => match unsafe { libc::fork() } {
                0 => unsafe { libc::_exit(libc::sleep(30) as i32) },
                child => Ok(child.to_string()),
            },
            (_, text) => {
                own.push(Buffer::from_slice(&pool(SHARED), text.as_bytes()).unwrap());
                own[own.len() - 1].export().map(|handle| handle.to_string())
            }
        };
        println!("\n> {}", answer.unwrap_or_else(|error| format!("{:?}", error.kind())));
    }
}

impl Peer {
    fn new() -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args(["ipc::another_process_sees_the_same_bytes", "--exact", "--nocapture"])
            .env("UMPOOL_TEST_PEER", "1");
        let mut child = command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        Self(child, lines)
    }

    fn ask(&mut self, order: impl std::fmt::Display) -> String {
        writeln!(self.0.stdin.as_ref().unwrap(), "{order}").unwrap();
        self.1.find_map(|line| line.unwrap().strip_prefix("> ").map(String::from)).unwrap()
    }

    fn kill(&mut self) {
        self.0.kill().and(self.0.wait()).unwrap();
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        unsafe { libc::kill(-(self.0.id() as i32), libc::SIGKILL) };
        self.kill();
    }
}

fn pool(config: &str) -> Arc<dyn Pool> {
    Config::parse(config).unwrap().open_pool("main").unwrap()
}

fn crc(bytes: &[u8]) -> String {
    crc32fast::hash(bytes).to_string()
}

fn share_both_ways(pool: &Arc<dyn Pool>, peer: &mut Peer, size: usize) {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(size as u64).fill(&mut bytes);
    let (_neighbour, buffer) = (Buffer::<u8>::zeroed(pool, 100).unwrap(), Buffer::from_slice(pool, &bytes).unwrap());
    let handle = buffer.export().unwrap();
    assert!(handle == buffer.export().unwrap() && handle.size() == size && handle.reach() >= size);
    assert_eq!(sum(&handle.open().unwrap()).unwrap(), crc(&bytes));
    assert_eq!(peer.ask(format!("open {handle}")), crc(&bytes), "{pool:?}, {size} bytes");
    assert_eq!(peer.ask("write yours"), "done");
    assert!(buffer.to_vec().unwrap().ends_with(b"yours"));
    assert_eq!(peer.ask("close"), "1");
}

fn share_from_every_kind(provider: ProviderParams) {
    let (provider, mut peer) = (provider.build().unwrap(), Peer::new());
    for params in every_kind().chain([stream_pool().pages(false)]) {
        let pool = params.build(provider.clone()).unwrap();
        [100, 70_000, 5 * MIB + 1].into_iter().for_each(|size| share_both_ways(&pool, &mut peer, size));
        let part = ProviderParams::new(ProviderKind::Fixed).region(umpool::nest(&pool, 8 * MIB).unwrap());
        share_both_ways(&params.build(part.build().unwrap()).unwrap(), &mut peer, 3000);
        drop(part);
        pool.trim(0).unwrap();
        assert_eq!(pool.stats().held_bytes, 0);
    }
    let pool = stream_pool().page_size(2 * MIB).build(provider).unwrap();
    let _teeth = comb(&pool, 5, 6 * MIB, Stream::DEFAULT);
    pool.trim(pool.stats().held_bytes - 1).unwrap();
    share_both_ways(&pool, &mut peer, 15 * MIB);
    assert_eq!(figure(&pool, "stitched_blocks"), 1);
}

#[test]
fn another_process_sees_the_same_bytes() {
    if std::env::var_os("UMPOOL_TEST_PEER").is_some() {
        return obey();
    }
    share_from_every_kind(ProviderParams::new(ProviderKind::Os).shared(true));
    let folder = tempfile::tempdir().unwrap();
    for path in [folder.path(), &folder.path().join("heap")] {
        share_from_every_kind(ProviderParams::new(ProviderKind::File).path(path.to_str().unwrap().into()));
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    assert_eq!(folder.path().join("heap").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

fn is_held_until_its_openers_close_or_die(config: &str) {
    let (pool, mut peers) = (pool(config), [Peer::new(), Peer::new()]);
    let buffer = Buffer::from_slice(&pool, &[7u8; 4096]).unwrap();
    let (handle, address) = (buffer.export().unwrap(), buffer.as_ptr());
    peers.iter_mut().for_each(|peer| assert_eq!(peer.ask(format!("open {handle}")), crc(&[7; 4096])));
    drop(buffer);
    assert_eq!(peers[0].ask(format!("open {handle}")), "InvalidPointer");
    assert_eq!(peers[0].ask("close"), "1");
    pool.trim(0).unwrap();
    let other = Buffer::<u8>::zeroed(&pool, 4096).unwrap();
    assert_eq!((other.as_ptr() == address, pool.stats().pending_bytes), (false, 4096));
    assert_eq!(peers[1].ask("sum"), crc(&[7; 4096]));
    peers[1].ask("fork");
    peers[1].kill();
    assert!(eventually(|| pool.stats().pending_bytes == 0));

    // The same address, exported again: the old handle stays stale, and the new one shows the new block.
    let again: Vec<_> = (0..64).map(|_| Buffer::from_slice(&pool, &[9u8; 4096]).unwrap()).collect();
    let new = again.iter().find(|buffer| buffer.as_ptr() == address).unwrap().export().unwrap();
    assert_eq!(peers[0].ask(format!("open {handle}")), "InvalidPointer");
    assert_eq!(peers[0].ask(format!("open {new}")), crc(&[9; 4096]));
}

#[test]
fn a_freed_block_is_held_until_its_openers_close_or_die() {
    for kind in ["stream", "jemalloc", "disjoint"] {
        is_held_until_its_openers_close_or_die(&format!("{SHARED}kind = '{kind}'"));
    }
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU"]
fn gpu_blocks_are_shared_stitched_ones_too() {
    let _turn = cuda::gpu();
    share_from_every_kind(ProviderParams::new(ProviderKind::Cuda));
    is_held_until_its_openers_close_or_die("providers.gpu.kind = 'cuda'\n[pools.main]");
}

#[test]
fn opens_are_counted_and_a_dead_exporter_is_an_error() {
    let mut peer = Peer::new();
    let [first, second] = ["one", "two"].map(|text| peer.ask(format!("export {text}")).parse::<IpcHandle>().unwrap());
    let blocks = [(); 2].map(|()| first.open().unwrap());
    assert_eq!((blocks[0].as_ptr(), blocks[0].opens()), (blocks[1].as_ptr(), 2));
    assert_eq!(kind_of(blocks[0].read(1, &mut [0; 3])), ErrorKind::InvalidArgument);
    // A child of the exporter lives on, and must not keep its socket.
    peer.ask("fork");
    peer.kill();
    assert_eq!([first, second].map(|handle| kind_of(handle.open())), [ErrorKind::Unavailable; 2]);
    assert_eq!(Peer::new().ask(format!("open {second}")), "Unavailable");
    assert_eq!(sum(&blocks[1]).unwrap(), crc(b"one"));
}

#[test]
fn every_open_of_a_stopped_exporters_handles_fails_within_ten_seconds() {
    let mut peer = Peer::new();
    let handles = ["a", "b", "c", "d"].map(|text| peer.ask(format!("export {text}")).parse::<IpcHandle>().unwrap());
    let (mut status, pid) = (0, peer.0.id() as i32);
    unsafe { (libc::kill(pid, libc::SIGSTOP), libc::waitpid(pid, &mut status, libc::WUNTRACED)) };
    let began = std::time::Instant::now();
    let open = |handle: IpcHandle| std::thread::spawn(move || kind_of(handle.open()));
    assert_eq!(handles.map(open).map(|thread| thread.join().unwrap()), [ErrorKind::Unavailable; 4]);
    // One after another, two would take twenty.
    assert!(began.elapsed().as_secs() < 18);
    unsafe { libc::kill(pid, libc::SIGCONT) };
    assert_eq!(sum(&handles[2].open().unwrap()).unwrap(), crc(b"c"));
}

#[test]
fn a_reopen_is_refused_from_the_moment_of_the_free() {
    let (pool, count) = (pool(SHARED), 300);
    let buffers: Vec<_> = (0..count).map(|_| Buffer::<u8>::zeroed(&pool, 64).unwrap()).collect();
    let handles: Vec<_> = buffers.iter().map(|buffer| buffer.export().unwrap()).collect();
    let (_open, freed) = (Vec::from_iter(handles.iter().map(|handle| handle.open().unwrap())), AtomicUsize::new(0));
    let check = || {
        let stale = freed.load(SeqCst);
        handles[stale.saturating_sub(2)..stale]
            .iter()
            .for_each(|handle| assert_eq!(kind_of(handle.open()), ErrorKind::InvalidPointer));
        assert!(handles[count - 1].open().is_ok());
    };
    let mut buffers = buffers.into_iter();
    freed.store(buffers.by_ref().take(100).count(), SeqCst);
    check();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while freed.load(SeqCst) < count - 1 {
                check()
            }
        });
        for buffer in buffers.by_ref().take(count - 101) {
            assert!(buffer.export().and_then(|handle| handle.open().and(handle.open())).is_ok());
            drop(buffer);
            freed.fetch_add(1, SeqCst);
            check();
        }
    });
}

#[test]
#[ignore = "needs root, to become another user"]
fn another_user_is_refused_when_run_as_root() {
    let (buffer, mut peer) = (Buffer::from_slice(&pool(SHARED), b"secret").unwrap(), Peer::new());
    assert_eq!(peer.ask("user"), "0");
    assert_eq!(peer.ask(format!("open {}", buffer.export().unwrap())), "Unavailable");
    assert_eq!(kind_of(peer.ask("export theirs").parse::<IpcHandle>().unwrap().open()), ErrorKind::Unavailable);
}

#[test]
fn a_handle_survives_serde_and_no_damaged_one_opens() {
    let buffer = Buffer::<u8>::zeroed(&pool(SHARED), 0).unwrap();
    let handle = buffer.export().unwrap();
    assert_eq!(toml::Value::try_from(handle).unwrap().try_into::<IpcHandle>().unwrap().open().unwrap().size(), 0);
    for bit in 0..8 * IpcHandle::LEN {
        let mut bytes = handle.to_bytes();
        bytes[bit / 8] ^= 1 << (bit % 8);
        assert!(IpcHandle::from_bytes(&bytes).is_err() && IpcHandle::from_bytes(&bytes[..bit / 8]).is_err());
        // Even with its checksum mended, it names nothing.
        let checksum = crc32fast::hash(&bytes[..44]).to_le_bytes();
        bytes[44..].copy_from_slice(&checksum);
        if !(20..28).contains(&(bit / 8)) && bit < 8 * 44 {
            assert!(IpcHandle::from_bytes(&bytes).and_then(|forged| forged.open()).is_err(), "bit {bit}");
        }
    }
}

#[test]
fn shared_memory_is_never_a_slice_and_private_memory_is_never_exported() {
    let shared = pool(SHARED);
    assert!(Buffer::<u8>::zeroed(&shared, 8).unwrap().map().is_err() && PoolAllocator::new(shared).is_err());
    for params in every_kind() {
        assert_eq!(kind_of(Buffer::<u8>::zeroed(&on_os(params), 8).unwrap().export()), ErrorKind::Unsupported);
    }
}
