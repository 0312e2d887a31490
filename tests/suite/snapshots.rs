//! PyTorch snapshots, and the `report` and `tune` commands.
#![cfg(feature = "cli")]

use crate::cli::{HEADER, Shell, shared_trace};
use serde_json::{Value, json};
use std::io::Write;

fn pickled(value: &Value) -> Vec<u8> {
    match value {
        Value::Number(number) => [&[0x8a, 8][..], &number.as_u64().unwrap().to_le_bytes()].concat(),
        Value::String(text) => [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat(),
        Value::Array(items) => [b"](".to_vec(), items.iter().flat_map(pickled).collect(), b"e".to_vec()].concat(),
        Value::Object(map) => {
            let pairs = map.iter().flat_map(|(key, value)| [pickled(&json!(key)), pickled(value)].concat());
            [b"}(".to_vec(), pairs.collect(), b"u".to_vec()].concat()
        }
        _ => b"N".to_vec(),
    }
}

pub fn with_snapshot(snapshot: Value) -> Shell {
    let shell = Shell::new();
    shell.write("s.pickle", [b"\x80\x02", &pickled(&snapshot)[..], b"."].concat());
    shell
}

pub fn entry(action: &str, addr: u64, size: u64) -> Value {
    json!({"action": action, "addr": addr, "size": size, "stream": 0})
}

pub fn page(shell: &Shell, arguments: &[&str]) -> String {
    let (status, _, errors) = shell.run(&[&["report", "-o", "r.html"], arguments].concat());
    assert_eq!(status, 0, "{errors}");
    std::fs::read_to_string(shell.0.path().join("r.html")).unwrap()
}

#[test]
fn a_real_snapshot_replays_and_its_report_shows_what_pytorch_held() {
    let (shell, snapshot) = (Shell::new(), shared_trace("mlp_snapshot.pickle"));
    let result = &shell.json(&["replay", &snapshot, "--config", "sim.toml", "--verify"])[0];
    assert_eq!((&result["allocations"], &result["peak_live_bytes"]), (&115.into(), &168409320.into()));
    let page = page(&shell, &[&snapshot]);
    assert!(page.contains("needs 160.61 MiB") && page.contains("PyTorch held ") && page.contains(".py:"));
    assert!(!page.contains("<script") && !page.contains("http:") && !page.contains("https:"));
}

#[test]
fn each_device_is_a_trace_and_a_history_may_start_mid_run() {
    let old_block = json!({"address": 64, "size": 512, "requested_size": 500, "state": "active_allocated"});
    let shell = with_snapshot(json!({
        "segments": [{"device": 2, "address": 64, "total_size": 8192, "blocks": [old_block]}],
        "device_traces": [
            [entry("alloc", 16, 7)],
            [],
            [entry("alloc", 16, 100), entry("free_requested", 32, 20), entry("free_completed", 32, 20), {"action": "oom"}],
        ],
    }));
    let results = shell.json(&["replay", "s.pickle", "--config", "sim.toml"]);
    assert_eq!((&results[0]["trace"], &results[0]["peak_live_bytes"]), (&json!("s (device 0)"), &json!(7)));
    assert_eq!((&results[1]["trace"], &results[1]["peak_live_bytes"]), (&json!("s (device 2)"), &json!(620)));
    assert_eq!(results[1]["skipped"].as_object().unwrap().values().collect::<Vec<_>>(), [2, 1]);
    assert!(page(&shell, &["s.pickle"]).contains("PyTorch held 8.00 KiB"));
}

#[test]
fn a_snapshot_that_cannot_be_used_says_why_and_runs_nothing() {
    with_snapshot(json!({"segments": [], "device_traces": [[]]})).fails(
        &["report", "s.pickle"],
        2,
        "_record_memory_history",
    );
    with_snapshot(json!({"weights": 1})).fails(&["tune", "s.pickle"], 2, "not a PyTorch memory snapshot");
    with_snapshot(json!({"device_traces": [[{"action": "alloc"}]]})).fails(
        &["replay", "s.pickle"],
        2,
        "entry 1: `addr`",
    );
    let shell = Shell::new();
    let whole = std::fs::read(shared_trace("mlp_snapshot.pickle")).unwrap();
    for (bytes, expected) in [
        (b"\x80\x02cos\nsystem\nX\x07\0\0\0touch x\x85R.".to_vec(), "byte 2: the pickle asks to run code"),
        ([&b"\x80\x02]"[..], &[0x85; 100], b"."].concat(), "nest at most 32"),
        ([&b"\x80\x02"[..], &[b'('; 100]].concat(), "nest at most 32"),
        (b"\x80\x04\x8d\xff\xff\xff\xff\xff\xff\xff\xff".to_vec(), "cut off"),
        (whole[..whole.len() / 2].to_vec(), "cut off"),
    ] {
        shell.write("s.pickle", bytes);
        shell.fails(&["replay", "s.pickle"], 2, expected);
    }
    assert!(!shell.0.path().join("x").exists());
}

#[test]
fn a_pickle_of_many_values_and_few_entries_is_refused_before_it_is_all_read() {
    let shell = Shell::new();
    for piece in [&b"]\x94"[..], b"N\x85", b"}", b"h\0", b"\x8c\x01x"] {
        let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        packed.write_all(b"\x80\x04]\x94").and_then(|()| packed.write_all(&piece.repeat(3_000_000))).unwrap();
        // A reader that got this far would report the damage.
        shell.write("s.pickle.gz", [packed.finish().unwrap(), b"junk".to_vec()].concat());
        shell.fails(&["replay", "s.pickle.gz"], 2, "too few entries to be a memory snapshot");
    }
    let frames = Vec::from_iter((0..200).map(|line| json!({"filename": "a.py", "line": line, "name": "f"})));
    let entries = (1..=1500).map(|addr| json!({"action": "alloc", "addr": addr, "size": 1, "frames": frames}));
    let shell = with_snapshot(json!({"device_traces": [Vec::from_iter(entries)]}));
    assert_eq!(shell.json(&["replay", "s.pickle", "--config", "sim.toml"])[0]["allocations"], 1500);
}

#[test]
fn names_from_a_trace_stay_text() {
    let frames = json!([{"filename": "<img src=x>.py", "line": 1, "name": "</summary><script>"}]);
    let shell =
        with_snapshot(json!({"device_traces": [[{"action": "alloc", "addr": 16, "size": 9, "frames": frames}]]}));
    let name = "<b>\n[pools.extra]\n.pickle";
    std::fs::rename(shell.0.path().join("s.pickle"), shell.0.path().join(name)).unwrap();
    shell.write("c.toml", "providers.gpu.kind = 'cuda'\n[pools.'<u>']\ntrace = 'unwanted.csv'");
    let page = page(&shell, &[name, "--config", "c.toml"]);
    assert!(
        page.contains("&lt;img src=x&gt;.py:1")
            && ["<img", "<script", "<b>", "<u>"].iter().all(|tag| !page.contains(tag))
    );
    assert!(!shell.0.path().join("unwanted.csv").exists());
    shell.json(&["tune", name]);
    assert_eq!(shell.json(&["check", "pools.toml"])["pools"].as_object().unwrap().len(), 1);
}

#[test]
fn tune_writes_a_config_that_replay_confirms() {
    let (shell, trace) = (Shell::new(), shared_trace("rmm_cupy_sort.csv"));
    for limit in [&[][..], &["--limit", "142MiB"]] {
        let best = &shell.json(&[&["tune", &trace, "-o", "best.toml"], limit].concat())[0];
        let replayed = &shell.json(&["replay", &trace, "--config", "best.toml"])[0];
        assert_eq!((&replayed["peak_held_bytes"], &replayed["kind"]), (&best["peak_held_bytes"], &best["kind"]));
    }
    assert_eq!(shell.json(&["check", "best.toml"])["pools"]["main"]["limit"], "142MiB");
    shell.fails(&["tune", &trace, "--limit", "100MiB", "-o", "none.toml"], 1, "138.32 MiB live");
    assert!(!shell.0.path().join("none.toml").exists());
}

#[test]
fn no_command_writes_over_its_input() {
    let (shell, text) = (Shell::new(), format!("{HEADER}1,0,allocate,0x1,0,0\n"));
    shell.write("t.csv", &text);
    shell.write("records.toml", "providers.gpu.kind = 'sim'\npools.main.trace = 't.csv'");
    for (command, flag, file) in
        [("report", "-o", "./t.csv"), ("tune", "-o", "t.csv"), ("replay", "--config", "records.toml")]
    {
        shell.fails(&[command, "t.csv", flag, file], 2, "would be overwritten");
    }
    assert!(page(&shell, &["t.csv"]).contains("needs 0 B"));
    assert_eq!(std::fs::read_to_string(shell.0.path().join("t.csv")).unwrap(), text);
}

#[test]
fn a_recording_of_a_replay_is_the_same_trace() {
    let shell = Shell::new();
    shell.write("records.toml", "providers.gpu.kind = 'sim'\npools.main.trace = 'again.csv'");
    let first = &shell.json(&["replay", "--config", "records.toml"])[0];
    let second = &shell.json(&["replay", "again.csv", "--config", "sim.toml"])[0];
    assert!(
        ["allocations", "peak_live_bytes", "peak_held_bytes", "skipped"].iter().all(|key| first[key] == second[key])
    );
}
