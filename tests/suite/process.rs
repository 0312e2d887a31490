//! Fork, and process exit.

use crate::support::*;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use umpool::{ErrorKind, Label, Pool, PoolKind, ProviderKind, ProviderParams, Recorder, Stream};

/// Runs `work` in a forked child, and says whether it gave true within ten seconds.
fn in_child(work: impl FnOnce() -> bool) -> bool {
    let mut status = -1;
    unsafe {
        match libc::fork() {
            0 => {
                libc::alarm(10);
                libc::_exit(!std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or(false) as i32)
            }
            child => libc::waitpid(child, &mut status, 0),
        };
    }
    status == 0
}

#[test]
fn a_fork_amid_other_threads_leaves_private_pools_working_and_the_rest_refusing() {
    let by_chunks =
        every_kind().map(|params| if params.kind() == PoolKind::Stream { params.pages(false) } else { params });
    let (private, stop): (Vec<_>, _) = (by_chunks.map(on_os).collect(), AtomicBool::new(false));
    let others: Vec<_> = every_kind().map(on_sim).chain([on_os(stream_pool())]).collect();
    let round = |pools: &[Arc<dyn Pool>], size| {
        pools.iter().all(|pool| pool.alloc(size, 0).and_then(|block| unsafe { pool.free(block) }).is_ok())
    };
    let kept: Vec<_> = private.iter().chain(&others).map(|pool| (pool, pool.alloc_zeroed(1, 64, 0).unwrap())).collect();
    let all_passed = std::thread::scope(|scope| {
        for size in [64, 300_000] {
            let (private, others, stop) = (&private, &others, &stop);
            scope.spawn(move || {
                while !stop.load(Relaxed) {
                    assert!(round(private, size) && round(others, size))
                }
            });
        }
        let child = || {
            let refuses = |(pool, block): &(&Arc<dyn Pool>, _)| {
                let kinds = [kind_of(pool.alloc(64, 0)), kind_of(unsafe { pool.free(*block) }), kind_of(pool.trim(0))];
                kinds == [ErrorKind::Forked; 3]
            };
            let works = |(pool, block): &(&Arc<dyn Pool>, _)| {
                unsafe { pool.provider().fill(*block, 1, 64).and(pool.free(*block)) }.and(pool.trim(0)).is_ok()
            };
            round(&private, 64)
                && round(&private, 300_000)
                && kept[..4].iter().all(works)
                && kept[4..].iter().all(refuses)
        };
        let all_passed = (0..40).all(|_| in_child(child));
        stop.store(true, Relaxed);
        all_passed
    });
    assert!(all_passed);
    kept.iter().for_each(|(pool, block)| assert_filled(pool, *block, 64, 0));
}

#[test]
fn a_child_that_drops_a_pool_releases_nothing() {
    let mut pool = Some(on_os(stream_pool()));
    let block = pool.as_ref().unwrap().alloc(MIB, 0).unwrap();
    unsafe { block.write_bytes(5, MIB) };
    assert!(in_child(|| pool.take().is_some()));
    assert_filled(&pool.unwrap(), block, MIB, 5);
}

#[test]
fn what_a_child_writes_to_private_memory_stays_in_the_child() {
    for pool in every_kind().map(on_os) {
        comb(&pool, 4, 4 * MIB, Stream::DEFAULT);
        // On the stream pool, the last one is stitched.
        let blocks = [100, MIB, 12 * MIB].map(|size| (pool.alloc(size, 0).unwrap(), size));
        let fill = |byte| blocks.iter().for_each(|&(block, size)| unsafe { block.write_bytes(byte, size) });
        let has = |byte| blocks.iter().for_each(|&(block, size)| assert_filled(&pool, block, size, byte));
        let replace = |old, new| {
            has(old);
            fill(new);
            has(new);
            true
        };
        fill(5);
        assert!(in_child(|| replace(5, 6) && in_child(|| replace(6, 7)) && replace(6, 8)), "{pool:?}");
        has(5);
    }
}

#[test]
fn a_file_can_be_opened_again_while_a_child_lives() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let open = || ProviderParams::new(ProviderKind::File).path(file.path().to_str().unwrap().into()).build();
    let mut provider = Some(open().unwrap());
    assert!(in_child(|| provider.take().is_some()) && open().is_err());
    let child = unsafe { libc::fork() };
    (child == 0).then(|| unsafe { libc::_exit(libc::sleep(30) as i32) });
    let reopened = provider.map(drop).map(|()| open());
    unsafe { (libc::kill(child, libc::SIGKILL), libc::waitpid(child, &mut 0, 0)) };
    assert!(matches!(reopened, Some(Ok(_))));
}

#[test]
fn a_closed_pipe_and_a_limit_on_files_raise_no_signal() {
    if !is_alone("process::a_closed_pipe_and_a_limit_on_files_raise_no_signal") {
        return;
    }
    let (folder, (reader, writer)) = (tempfile::tempdir().unwrap(), std::io::pipe().unwrap());
    let piped = Recorder::new(format!("/proc/self/fd/{}", writer.as_raw_fd())).record(on_sim(stream_pool())).unwrap();
    unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        libc::setrlimit(libc::RLIMIT_FSIZE, &libc::rlimit { rlim_cur: 100_000, rlim_max: 100_000 });
    }
    drop(reader);
    let path = folder.path().join("t.csv");
    let (filed, _label) = (Recorder::new(&path).record(on_sim(stream_pool())).unwrap(), Label::new("for the notes"));
    for pool in [piped, filed] {
        (0..10_000).for_each(|_| unsafe { pool.free(pool.alloc(64, 0).unwrap()) }.unwrap());
    }
    assert!(std::fs::read(path).unwrap().last().is_none_or(|&last| last == b'\n'));
    let file = ProviderParams::new(ProviderKind::File).path(folder.path().to_str().unwrap().into());
    for provider in [file, ProviderParams::new(ProviderKind::Os).shared(true), ProviderParams::new(ProviderKind::Os)] {
        assert_eq!(
            kind_of(stream_pool().build(provider.build().unwrap()).unwrap().alloc(4 * MIB, 0)),
            ErrorKind::OutOfMemory
        );
    }
}

/// Makes `membarrier` fail from now on, for this thread and those that it starts.
fn deny_membarrier() {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, libc::SYS_membarrier as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter), 0);
    }
}

#[test]
fn trims_and_forks_complete_after_a_sandbox_denies_membarrier() {
    if !is_alone("process::trims_and_forks_complete_after_a_sandbox_denies_membarrier") {
        return;
    }
    unsafe { libc::alarm(60) };
    let (pools, stop): (Vec<_>, _) = (every_kind().map(on_os).collect(), AtomicBool::new(false));
    let rounds = AtomicUsize::new(0);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(Relaxed) {
                pools.iter().for_each(|pool| unsafe { pool.free(pool.alloc(64, 0).unwrap()) }.unwrap());
                rounds.fetch_add(1, Relaxed);
            }
        });
        // By then the other thread has caches, and the bias of each lock.
        assert!(eventually(|| rounds.load(Relaxed) > 1000));
        deny_membarrier();
        (0..20).for_each(|_| pools.iter().for_each(|pool| pool.trim(0).unwrap()));
        assert!(in_child(|| true));
        stop.store(true, Relaxed);
    });
    assert!(pools.iter().all(|pool| pool.trim(0).is_ok() && pool.stats().held_bytes == 0));
}

/// In a new process: leaves global pools with live blocks and events, closes half of them late, and exits.
fn exits_cleanly(test: &str, kind: ProviderKind, runs: usize) {
    static POOLS: OnceLock<std::sync::Mutex<Vec<Arc<dyn Pool>>>> = OnceLock::new();
    extern "C" fn close_late() {
        POOLS.get().unwrap().lock().unwrap().truncate(4);
    }
    if std::env::var_os("UMPOOL_TEST_CHILD").is_some() {
        // Registered before the driver's own handlers, so it runs after them.
        unsafe { libc::atexit(close_late) };
        let device = provider(kind);
        let pools: Vec<_> =
            every_kind().chain(every_kind()).map(|params| params.build(device.clone()).unwrap()).collect();
        for pool in &pools {
            unsafe {
                pool.alloc(MIB, 0)
                    .and(pool.free_async(pool.alloc_async(MIB, 0, Stream::DEFAULT).unwrap(), Stream::DEFAULT))
            }
            .unwrap();
        }
        POOLS.set(pools.into()).unwrap();
        std::process::exit(0);
    }
    for _ in 0..runs / 10 {
        std::thread::scope(|scope| (0..10).for_each(|_| drop(scope.spawn(|| assert_passes(&alone(test))))));
    }
}

#[test]
fn exit_with_live_blocks_and_events() {
    exits_cleanly("process::exit_with_live_blocks_and_events", ProviderKind::Sim, 100);
}

#[test]
#[ignore = "needs a GPU"]
fn exit_with_live_blocks_and_events_on_a_gpu() {
    exits_cleanly("process::exit_with_live_blocks_and_events_on_a_gpu", ProviderKind::Cuda, 100);
}
