//! Older logs, and what `report` and `tune` make of a request that failed.
#![cfg(feature = "cli")]

use crate::cli::{HEADER, Shell};
use crate::snapshots::{entry, page, with_snapshot};
use crate::support::*;
use serde_json::json;
use umpool::trace::{Cause, Contender, Reporter, Trace};
use umpool::{Config, Limit, PoolKind, PoolParams};

const LIVE: &str = "52,09:14:07.250000,allocate,0x7b0000000000,1073741824,0x0\n\
                    52,09:14:08.100000,allocate,0x7b0040000000,2147483648,0x0\n";
const FAILURE: &str = "52,09:14:09.750000,allocate failure,(nil),6442450944,0x0\n";

fn with_log(text: String) -> Shell {
    let shell = Shell::new();
    shell.write("t.csv", text);
    shell
}

/// The printed verdict, which the page must have too.
#[track_caller]
fn verdict(shell: &Shell, arguments: &[&str], expected: &[&str]) -> String {
    let (page, (_, printed, _)) = (page(shell, arguments), shell.run(&[&["report"], arguments].concat()));
    expected.iter().for_each(|part| assert!(printed.contains(part) && page.contains(part), "{part:?} in {printed}"));
    printed
}

#[test]
fn times_with_a_colon_and_across_midnight() {
    let rows = |times: [&str; 3]| {
        let rest = ["allocate,0x7b0000000000,8388608", "allocate,0x7b0000800000,4096", "free,0x7b0000000000,8388608"];
        times.iter().zip(rest).map(|(time, rest)| format!("52,{time},{rest},0x0\n")).collect::<String>()
    };
    for (times, length) in [
        (["09:14:07.250000", "09:14:08.100000", "09:14:09.750000"], ">2.500 s<"),
        (["23:59:58.500000", "23:59:59.500000", "00:00:20.500000"], ">22.000 s<"),
    ] {
        let dotted = format!("{HEADER}{}", rows(times));
        let (expected, colons) = (page(&with_log(dotted.clone()), &["t.csv"]), dotted.replace('.', ":"));
        assert!(expected.contains(length));
        let no_thread = colons.replace("Thread,", "").replace("52,", "");
        for text in [colons, no_thread, dotted.replace("free", "deallocate")] {
            assert_eq!(page(&with_log(text), &["t.csv"]), expected);
        }
    }
    with_log(format!("{HEADER}1,0,release,0x1,8,0\n{LIVE}")).fails(
        &["replay", "t.csv"],
        2,
        "t.csv:2: Action is \"release\"",
    );
}

#[test]
fn the_log_of_2019_gives_a_trace_for_each_device() {
    let whole = "Event Type,Device ID,Address,Stream,Size (bytes),Free Memory,Total Memory,Current Allocs,Start,End,Elapsed,Location
Alloc,0,0x7b0000000000,0,8388608,0,0,1,2.5,2.50002,2e-05,src/sort.cu:40
Alloc,1,0x7a0000000000,0,4096,0,0,2,2.75,2.75001,1e-05,src/sort.cu:41
Free,0,0x7b0000000000,0,0,0,0,1,3.125,3.12501,1e-05,src/sort.cu:77\n";
    let earliest = whole.lines().map(|line| format!("{}\n", line.rsplit_once(',').unwrap().0)).collect();
    for (text, has_sites) in [(whole.into(), true), (earliest, false)] {
        let shell = with_log(text);
        let results = shell.json(&["replay", "t.csv", "--config", "sim.toml"]);
        let found = [0, 1].map(|device| {
            json!([results[device]["trace"], results[device]["peak_live_bytes"], results[device]["skipped"]])
        });
        assert_eq!(found, [json!(["t (device 0)", 8388608, {}]), json!(["t (device 1)", 4096, {}])]);
        let page = page(&shell, &["t.csv"]);
        assert!(page.contains(">0.625 s<") && page.contains("src/sort.cu:40") == has_sites && !page.contains(":77"));
    }
}

#[test]
fn a_report_opens_with_the_request_and_a_replay_leaves_it_out() {
    let opening = "A request for 6.00 GiB failed with 3.00 GiB live: 9.00 GiB together.";
    for pointer in ["(nil)", "0x0", ""] {
        let shell = with_log(format!("{HEADER}{LIVE}{}", FAILURE.replace("(nil)", pointer)));
        let printed = verdict(&shell, &["t.csv"], &[opening, "--device-size", "stream in 9.00 GiB"]);
        assert!(printed.starts_with(&format!("t: {opening}")) && !printed.contains("needs 3.00 GiB"));
        let result = &shell.json(&["replay", "t.csv", "--config", "sim.toml"])[0];
        assert_eq!((&result["allocations"], &result["peak_live_bytes"]), (&2.into(), &(3 * GIB).into()));
    }
    let shell = with_log(format!("{HEADER}{LIVE}{FAILURE}"));
    verdict(
        &shell,
        &["t.csv", "--device-size", "8GiB"],
        &["size: 8.00 GiB", "Verdict: too much live.", "no pool serves it"],
    );
    verdict(
        &shell,
        &["t.csv", "--device-size", "16GiB"],
        &["Verdict: fragmentation, or memory used outside", "served by stream"],
    );
    verdict(&shell, &["t.csv", "--device-size", "8GiB", "--config", "sim.toml"], &["no pool serves it"]);

    // A real driver would give each of these blocks 2 MiB.
    let small = (1..=1000).map(|block| format!("1,0,allocate,{block},{},0\n", MIB + 512)).collect::<String>();
    let shell = with_log(format!("{HEADER}{small}{FAILURE}"));
    verdict(&shell, &["t.csv", "--device-size", "7200MiB", "--pool", "proxy"], &["no pool serves it"]);
    verdict(&shell, &["t.csv", "--device-size", "7200MiB", "--pool", "stream"], &["served by stream"]);

    let shell = with_log(format!("{HEADER}{FAILURE}"));
    verdict(&shell, &["t.csv"], &["A request for 6.00 GiB failed with 0 B live"]);
    shell.fails(&["replay", "t.csv"], 2, "a request for 6.00 GiB");
    shell.fails(&["tune", "t.csv", "--limit", "4GiB"], 1, "a request for 6.00 GiB");
    assert_eq!(shell.json(&["tune", "t.csv", "--limit", "7GiB"])[0]["peak_held_bytes"], 6 * GIB);
}

fn snapshot(held: usize, free: usize) -> Shell {
    let oom = json!({"action": "oom", "size": 6 * GIB, "device_free": free, "stream": 0});
    let history = json!([entry("segment_alloc", 16, held as u64), entry("alloc", 16, 3 * GIB as u64), oom]);
    with_snapshot(json!({"segments": [{"device": 0, "address": 16, "total_size": held}], "device_traces": [history]}))
}

#[test]
fn a_snapshot_says_what_was_held_and_free() {
    let together = "6.00 GiB failed with 3.00 GiB live: 9.00 GiB";
    verdict(&snapshot(4 * GIB, GIB), &["s.pickle"], &[together, "allocator: 4.00 GiB", "Verdict: too much live."]);
    verdict(
        &snapshot(9 * GIB, GIB),
        &["s.pickle"],
        &["Verdict: fragmentation.", "On replay in 10.00 GiB, it is served by stream"],
    );
    verdict(
        &snapshot(4 * GIB, GIB),
        &["s.pickle", "--device-size", "24GiB"],
        &["Verdict: memory used outside", "has 19.00 GiB"],
    );
    verdict(&snapshot(4 * GIB, 20 * GIB), &["s.pickle"], &["Verdict: a limit that the trace does not show"]);
    snapshot(4 * GIB, GIB).fails(
        &["tune", "s.pickle"],
        1,
        "makes 9.00 GiB, so no pool can fit it in the device's room of 5.00 GiB",
    );
    snapshot(9 * GIB, GIB).fails(&["tune", "s.pickle", "--limit", "4GiB"], 1, "a request for 6.00 GiB");
    assert_eq!(snapshot(9 * GIB, GIB).json(&["tune", "s.pickle"])[0]["peak_held_bytes"], 9 * GIB);
}

#[test]
fn tune_proposes_only_what_fits_and_writes_it_for_the_real_device() {
    let shell = with_log(format!("{HEADER}{LIVE}{FAILURE}"));
    shell.fails(&["tune", "t.csv"], 2, "6.00 GiB that failed with 3.00 GiB live, which makes 9.00 GiB");
    shell.fails(&["tune", "t.csv", "--limit", "4GiB"], 1, "a request for 6.00 GiB");
    shell.fails(&["tune", "t.csv", "--device-size", "9GiB"], 1, "a request for 6.00 GiB");
    assert!(!shell.0.path().join("pools.toml").exists());
    let ranked = shell.json(&["tune", "t.csv", "--device-size", "10GiB"]);
    let held =
        ranked.as_array().unwrap().iter().map(|candidate| candidate["peak_held_bytes"].as_u64().unwrap() as usize);
    assert!(held.into_iter().all(|held| (9 * GIB..10 * GIB).contains(&held)));
    assert_eq!(shell.json(&["check", "pools.toml"])["providers"]["gpu"]["kind"], "cuda");

    let retried =
        "52,09:14:10.0,free,0x7b0040000000,2147483648,0x0\n52,09:14:11.0,allocate,0x7c0000000000,6442450944,0x0\n";
    let shell = with_log(format!("{HEADER}{LIVE}{FAILURE}{retried}"));
    assert_eq!(shell.json(&["tune", "t.csv", "--limit", "7GiB"])[0]["peak_held_bytes"], 7 * GIB);
    verdict(&shell, &["t.csv"], &["was served later", "needs 7.00 GiB at its peak"]);

    let more = "1,09:14:12.0,allocate,0x10,512,0\n1,09:14:12.0,free,0x10,512,0\n".repeat(200);
    with_log(format!("{HEADER}{LIVE}{FAILURE}{more}")).fails(
        &["tune", "t.csv", "--limit", "4GiB"],
        0,
        "warning: t has a request for 6.00 GiB",
    );
}

/// Runs `job` on a recorded pool of an 8 GiB device.
fn recorded(settings: &str, job: impl FnOnce(&dyn umpool::Pool)) -> (Shell, Vec<Trace>) {
    let shell = Shell::new();
    let path = shell.0.path().join("t.csv");
    let config =
        format!("providers.gpu = {{ kind = 'sim', size = '8GiB' }}\n[pools.main]\ntrace = {path:?}\n{settings}");
    job(&*Config::parse(&config).and_then(|config| config.open_pool("main")).unwrap());
    (shell, Trace::open(path).unwrap())
}

#[test]
fn our_own_recordings_tell_the_three_causes_apart() {
    let cause = |traces: &[Trace]| Reporter::new(traces).run().unwrap().cause();
    let too_much = |pool: &dyn umpool::Pool| assert!(pool.alloc(3 * GIB, 0).is_ok() && pool.alloc(6 * GIB, 0).is_err());
    for settings in ["", "flight_recorder = 1"] {
        let (shell, traces) = recorded(settings, too_much);
        assert_eq!(cause(&traces), Some(Cause::TooMuchLive));
        verdict(
            &shell,
            &["t.csv"],
            &["9.00 GiB together", "allocator: 3.00 GiB", "size: 8.00 GiB", "Free on it: 5.00 GiB"],
        );
        shell.fails(&["tune", "t.csv"], 1, "the device's room of 8.00 GiB");
    }
    let (shell, _) = recorded("limit = '4GiB'", too_much);
    verdict(&shell, &["t.csv"], &["Verdict: too much live.", "the limit is 4.00 GiB"]);

    let (_, traces) = recorded("", |pool| {
        let _other = pool.provider().alloc(5 * GIB, 256).unwrap();
        assert!(pool.alloc(2 * GIB, 0).is_ok() && pool.alloc(2 * GIB, 0).is_err());
    });
    assert_eq!(cause(&traces), Some(Cause::OutsideThePool));

    let (shell, traces) = recorded("pages = false\nchunk_size = '1GiB'", |pool| {
        unsafe { pool.free(pool.alloc(7 * GIB, 0).unwrap()) }.unwrap();
        let blocks = [(); 14].map(|()| pool.alloc(GIB / 2, 0).unwrap());
        blocks.iter().step_by(2).for_each(|&block| unsafe { pool.free(block) }.unwrap());
        assert!(pool.alloc(3 * GIB, 0).is_err());
    });
    assert_eq!(cause(&traces), Some(Cause::Fragmentation));
    let own = |name, params: PoolParams| Contender::new(name, move |device| params.build(device));
    let pools = [own("tight", stream_pool()), own("capped", PoolParams::new(PoolKind::Proxy).limit(Limit::Bytes(GIB)))];
    let summary = Reporter::new(&traces).pools(pools).run().unwrap().summary();
    assert!(summary.contains("it is served by tight, and not by capped"), "{summary}");
    assert!(shell.json(&["tune", "t.csv"])[0]["peak_held_bytes"].as_u64() <= Some(8 << 30));
    assert_eq!(shell.json(&["check", "pools.toml"])["providers"]["gpu"]["kind"], "cuda");

    // Notes that are of other rows are left out.
    shell.write("t.csv", format!("{HEADER}{}{FAILURE}", LIVE.repeat(20)));
    shell.fails(&["report", "t.csv"], 0, "do not match the rows");
    verdict(&shell, &["t.csv"], &["size: not recorded"]);
    shell.fails(&["report", "t.csv", "--pprof", "t.csv.notes"], 2, "would be overwritten");
}
