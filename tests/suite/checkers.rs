//! AddressSanitizer and Valgrind report mistakes in a host pool's blocks, and nothing else.

use crate::support::*;
use std::hint::black_box;
use std::process::Command;
use umpool::PoolKind;

/// A child process runs this, and makes the mistake that its variable names.
#[test]
fn a_program() {
    let case = std::env::var("UMPOOL_TEST_MISTAKE").unwrap_or_default();
    for params in every_kind().filter(|params| case.is_empty() || case.starts_with(params.kind().name())) {
        let pool = on_os(params);
        for size in [64, 100, 300 * KIB, 5 * MIB] {
            let [block, neighbour] = [(); 2].map(|()| pool.alloc_zeroed(1, size, 0).unwrap());
            unsafe {
                case.ends_with("overrun").then(|| block.add(size).write_volatile(1));
                let block = pool.realloc(block, 2 * size, 0).unwrap();
                assert_eq!(block.add(size - 1).read(), 0);
                block.write_bytes(1, pool.usable_size(block).unwrap());
                pool.free(block).unwrap();
                // Valgrind drops a load whose value is unused.
                black_box(case.ends_with("after_free").then(|| block.read_volatile()));
                pool.free(neighbour).and_then(|()| pool.trim(0)).unwrap();
            }
        }
    }
}

fn finds_mistakes(launcher: &[&str], reports: [&str; 2]) {
    let run = |case: &str| {
        let mut command = Command::new("env");
        command.args(launcher).arg(std::env::current_exe().unwrap()).args([
            "checkers::a_program",
            "--exact",
            "--nocapture",
        ]);
        let output = command.env("UMPOOL_TEST_MISTAKE", case).env_remove("UMPOOL_CHECKER").output().unwrap();
        (output.status.success(), String::from_utf8_lossy(&output.stderr).into_owned())
    };
    assert_eq!(run(""), (true, String::new()));
    // A `proxy` pool unmaps each freed block, so a use of it is a fault under any checker or none.
    for kind in [PoolKind::Jemalloc, PoolKind::Disjoint, PoolKind::Stream, PoolKind::Proxy] {
        for (mistake, report) in ["overrun", "after_free"].into_iter().zip(reports) {
            let (has_passed, errors) = run(&format!("{kind} {mistake}"));
            assert!(
                !has_passed && (errors.contains(report) || kind == PoolKind::Proxy && mistake != "overrun"),
                "{kind} {mistake}: {errors}"
            );
        }
    }
}

#[test]
#[ignore = "needs Valgrind"]
fn valgrind_sees_through_the_pools() {
    finds_mistakes(
        &["valgrind", "-q", "--error-exitcode=1", "--exit-on-first-error=yes"],
        ["Invalid write of size 1", "Invalid read of size 1"],
    );
}

#[test]
#[ignore = "needs a build with AddressSanitizer"]
fn the_address_sanitizer_sees_through_the_pools() {
    finds_mistakes(&[], ["WRITE of size 1", "READ of size 1"]);
}
