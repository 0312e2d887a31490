//! A threaded program on the global allocator.

use std::collections::BTreeMap;
use std::sync::mpsc::sync_channel;

#[global_allocator]
static GLOBAL: umpool::GlobalPool = umpool::GlobalPool::new();

thread_local!(static DROPPED_AT_EXIT: Vec<String> = vec!["x".repeat(100); 100]);

#[test]
fn threads_build_and_hand_over_collections_while_one_trims() {
    let (before, (sender, receiver)) = (GLOBAL.stats().live_bytes, sync_channel(8));
    std::thread::scope(|scope| {
        for (seed, sender) in (0..16).zip(std::iter::repeat(sender)) {
            scope.spawn(move || {
                DROPPED_AT_EXIT.with(Vec::len);
                let mut rng = fastrand::Rng::with_seed(seed);
                for _ in 0..50 {
                    let entry = |key: u8| (key, vec![key; rng.usize(..1 << (key % 18))]);
                    sender.send((0..=255).map(entry).collect::<BTreeMap<_, _>>()).unwrap();
                }
            });
        }
        for (index, map) in receiver.into_iter().enumerate() {
            assert!(map.iter().all(|(key, bytes)| bytes.iter().all(|byte| byte == key)));
            GLOBAL.trim(if index % 50 == 0 { 0 } else { usize::MAX }).unwrap();
        }
    });
    for size in [100, 5 << 20, (5 << 20) + 1] {
        drop(std::hint::black_box(vec![1u8; size]));
        assert!(std::hint::black_box(vec![0u8; size]).iter().all(|&byte| byte == 0));
    }
    assert!(Vec::<u8>::new().try_reserve(1 << 60).is_err());
    let stats = GLOBAL.stats();
    assert!(stats.peak_held_bytes > 5 << 20 && stats.live_bytes < before + (1 << 20), "{stats:?}");
}

/// Runs the calling test again with a config, and gives whether that passed and what it printed.
fn with_config(pool: &str) -> Option<(bool, String, tempfile::TempDir)> {
    std::env::var_os("UMPOOL_CONFIG").is_none().then_some(())?;
    let (folder, thread) = (tempfile::tempdir().unwrap(), std::thread::current());
    std::fs::write(folder.path().join("pools.toml"), format!("providers.ram.kind = 'os'\n{pool}")).unwrap();
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    command.args([thread.name().unwrap(), "--exact"]).current_dir(&folder).env("UMPOOL_CONFIG", "pools.toml");
    let output = command.output().unwrap();
    Some((output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap(), folder))
}

#[test]
fn a_config_gives_it_a_limit_and_a_trace_until_the_program_reads_that_itself() {
    if let Some((has_passed, text, folder)) = with_config("pools.main = { limit = '100MiB', trace = 'trace.csv' }") {
        let trace = std::fs::read_to_string(folder.path().join("trace.csv")).unwrap();
        return assert!(has_passed && trace.contains(",allocate failure,") && trace.contains(",12345,"), "{text}");
    }
    let mut bytes = std::hint::black_box(vec![7u8; 12345]);
    bytes.reserve_exact(60 << 20);
    bytes.reserve_exact(80 << 20);
    assert!(Vec::<u8>::new().try_reserve(40 << 20).is_err() && bytes[12344] == 7);
    umpool::Config::from_env().unwrap();
    bytes.reserve_exact(200 << 20);
    assert!(bytes[12344] == 7 && GLOBAL.stats().limit_bytes.is_none());
}

#[test]
fn a_bad_free_is_reported_and_may_abort() {
    use std::alloc::{GlobalAlloc, Layout};
    if let Some([reported, aborted]) =
        with_config("[pools.main]").zip(with_config("pools.main.abort_on_bad_free = true")).map(<[_; 2]>::from)
    {
        return assert!(
            reported.0 && !aborted.0 && [reported.1, aborted.1].iter().all(|text| text.contains("umpool: free(0x"))
        );
    }
    // SAFETY: the pool refuses the second free.
    unsafe {
        let block = GLOBAL.alloc(Layout::new::<[u8; 7777]>());
        (0..2).for_each(|_| GLOBAL.dealloc(block, Layout::new::<[u8; 7777]>()));
    }
}
