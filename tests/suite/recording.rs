//! Traces that pools write, and what they log.

use crate::support::*;
use std::collections::HashMap;
use std::path::Path;
use std::sync::{Mutex, Once};
use umpool::{ErrorKind, Limit, PoolKind, PoolParams, Recorder};

/// Checks that each free matches a live block. Gives the actions, and the sizes that are live at the end.
fn read(path: &Path) -> (Vec<String>, Vec<usize>) {
    let (text, mut live, mut actions) = (std::fs::read_to_string(path).unwrap(), HashMap::new(), Vec::new());
    assert!(text.starts_with("Thread,Time,Action,Pointer,Size,Stream\n") && text.ends_with('\n'));
    for row in text.lines().skip(1) {
        let [_, _, action, pointer, size, _] = row.split(',').collect::<Vec<_>>()[..] else { panic!("{row}") };
        match action {
            "allocate" => assert_eq!(live.insert(pointer, size), None, "{row}"),
            "free" => assert_eq!(live.remove(pointer), Some(size), "{row}"),
            _ => assert_eq!(action, "allocate failure"),
        }
        actions.push(action.to_string());
    }
    let mut sizes: Vec<usize> = live.values().map(|size| size.parse().unwrap()).collect();
    sizes.sort_unstable();
    (actions, sizes)
}

/// Runs `work`, and says whether the process has logged a warning with this text.
fn warns(expected: &str, work: impl FnOnce()) -> bool {
    static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());
    struct Capture;
    impl log::Log for Capture {
        fn enabled(&self, _: &log::Metadata<'_>) -> bool {
            true
        }
        fn log(&self, record: &log::Record<'_>) {
            LINES.lock().unwrap().push(record.args().to_string());
        }
        fn flush(&self) {}
    }
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| log::set_logger(&Capture).map(|()| log::set_max_level(log::LevelFilter::Warn)).unwrap());
    work();
    eventually(|| LINES.lock().unwrap().iter().any(|line| line.contains(expected)))
}

#[test]
fn threads_that_pass_addresses_around_leave_a_valid_order() {
    let folder = tempfile::tempdir().unwrap();
    for params in every_kind() {
        let (path, shared) = (folder.path().join("t.csv"), Mutex::new(Vec::new()));
        let pool = Recorder::new(&path).record(on_sim(params)).unwrap();
        let churn = || {
            for size in 0..5000 {
                let block = pool.alloc(size % 7 * 100, 0).unwrap();
                shared.lock().unwrap().insert(0, block.addr());
                let other = std::ptr::NonNull::with_exposed_provenance(shared.lock().unwrap().pop().unwrap());
                unsafe { pool.free(other) }.unwrap();
            }
        };
        std::thread::scope(|scope| drop([(); 4].map(|()| scope.spawn(churn))));
        let kept = pool.alloc(77, 0).unwrap();
        assert_eq!(kind_of(unsafe { pool.free(offset(kept, 1)) }), ErrorKind::InvalidPointer);
        assert!(Recorder::new(&path).record(pool.clone()).unwrap_err().to_string().contains("another pool"));
        drop(pool);
        let (actions, live) = read(&path);
        assert_eq!((actions.len(), live), (40_001, vec![77]));
    }
}

#[test]
fn the_file_is_whole_while_the_pool_runs_so_a_crash_leaves_it_readable() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let pool = Recorder::new(file.path()).record(on_sim(stream_pool())).unwrap();
    pool.alloc(123, 0).unwrap();
    assert!(eventually(|| std::fs::read_to_string(file.path()).unwrap().contains(",123,0x0\n")));
    assert_eq!(read(file.path()).1, [123]);
}

#[test]
fn a_full_disk_stops_the_trace_and_not_the_pool() {
    assert!(warns("the trace /dev/full has stopped", || {
        let pool = Recorder::new("/dev/full").record(on_sim(stream_pool())).unwrap();
        (0..300_000).for_each(|_| unsafe { pool.free(pool.alloc(64, 0).unwrap()) }.unwrap());
    }));
}

#[test]
fn a_flight_recorder_writes_the_latest_events_and_the_live_blocks_when_memory_runs_out() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let pool = on_sim(stream_pool().limit(Limit::Bytes(64 * MIB)));
    let pool = Recorder::new(file.path()).flight_recorder(10).record(pool).unwrap();
    let (_old, freed_late) = (pool.alloc(MIB, 0).unwrap(), pool.alloc(5, 0).unwrap());
    (0..1000).for_each(|_| unsafe { pool.free(pool.alloc(64, 0).unwrap()) }.unwrap());
    unsafe { pool.free(freed_late) }.unwrap();
    assert_eq!(file.path().metadata().unwrap().len(), 0);
    assert_eq!(kind_of(pool.alloc(GIB, 0)), ErrorKind::OutOfMemory);
    let (actions, live) = read(file.path());
    assert_eq!((actions.len(), actions[11].as_str(), live), (12, "allocate failure", vec![MIB]));
}

#[test]
fn a_pool_dropped_with_live_blocks_logs_them() {
    let leak = || drop(on_sim(PoolParams::new(PoolKind::Proxy)).alloc(333 * MIB, 0));
    assert!(warns("1 live blocks, 333.00 MiB in all; the largest: 333.00 MiB at 0x", leak));
}
