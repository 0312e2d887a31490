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
