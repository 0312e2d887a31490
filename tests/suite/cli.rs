//! The command line.
#![cfg(feature = "cli")]

use serde_json::Value;
use std::process::Command;

pub const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream\n";
pub const SIM: &str = "providers.gpu.kind = 'sim'\n[pools.main]\n";

/// A folder to run in, with a config for `sim`.
pub struct Shell(pub tempfile::TempDir);

pub fn shared_trace(name: &str) -> String {
    format!("{}/traces/{name}", env!("CARGO_MANIFEST_DIR"))
}

impl Shell {
    pub fn new() -> Self {
        let shell = Self(tempfile::tempdir().unwrap());
        shell.write("sim.toml", SIM);
        shell
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        std::fs::write(self.0.path().join(name), bytes).unwrap();
    }

    /// The exit status, standard output and standard error.
    pub fn run(&self, arguments: &[&str]) -> (i32, String, String) {
        let mut command = Command::new(env!("CARGO_BIN_EXE_umpool"));
        let output =
            command.args(arguments).current_dir(self.0.path()).env("CUDA_VISIBLE_DEVICES", "").output().unwrap();
        (
            output.status.code().unwrap(),
            String::from_utf8(output.stdout).unwrap(),
            String::from_utf8(output.stderr).unwrap(),
        )
    }

    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        let (status, output, errors) = self.run(&[arguments, &["--json"]].concat());
        assert_eq!(status, 0, "{errors}");
        serde_json::from_str(&output).unwrap()
    }

    #[track_caller]
    pub fn fails(&self, arguments: &[&str], expected_status: i32, expected: &str) {
        let (status, _, errors) = self.run(arguments);
        assert!(status == expected_status && errors.contains(expected), "status {status}: {errors}");
    }
}

#[test]
fn replay_alone_compares_every_kind_and_says_where() {
    let (status, table, notes) = Shell::new().run(&["replay"]);
    assert!(status == 0 && notes.contains("runs on sim"));
    assert!(["jemalloc", "disjoint", "proxy", "stream"].iter().all(|kind| table.contains(kind)));
}

#[test]
fn real_traces_verify_and_fit_in_three_percent_over_their_live_bytes() {
    let shell = Shell::new();
    for (name, allocations, live) in [
        ("gpt2_train.csv.gz", 14778, 13594206920u64),
        ("llama_finetune_varlen.csv.gz", 48310, 9681651680),
        ("llama_generate.csv.gz", 61318, 3912450080),
        ("resnet50_multiscale.csv.gz", 15589, 7440083359),
        ("bert_serve_4streams.csv.gz", 29328, 2349622528),
        ("rmm_cupy_sort.csv", 110, 145039583),
    ] {
        let limit = (live * 103 / 100 + (64 << 20)).to_string();
        let result =
            &shell.json(&["replay", &shared_trace(name), "--config", "sim.toml", "--verify", "--limit", &limit])[0];
        assert_eq!((&result["allocations"], &result["peak_live_bytes"]), (&allocations.into(), &live.into()));
        assert!(result["peak_held_bytes"].as_u64() >= Some(live) && result["ns_per_call"].as_f64() > Some(0.0));
    }
}

#[test]
fn verify_checks_contents_on_real_memory() {
    let shell = Shell::new();
    shell.write("os.toml", "providers.ram.kind = 'os'\npools.a.kind = 'stream'\npools.b.kind = 'jemalloc'");
    let results = shell.json(&["replay", &shared_trace("rmm_cupy_sort.csv"), "--config", "os.toml", "--verify"]);
    assert!(results.as_array().unwrap().iter().all(|result| result["verified"] == true && result["provider"] == "os"));
}

#[test]
fn traces_as_spreadsheets_save_them_read_the_same() {
    let (shell, clean) = (Shell::new(), std::fs::read_to_string(shared_trace("rmm_cupy_sort.csv")).unwrap());
    let quoted: String = clean.lines().map(|line| format!("\"{}\"\n", line.replace(',', "\",\""))).collect();
    let utf16: Vec<u8> =
        format!("\u{feff}{}", clean.replace(',', "\t")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
        clean.replace(',', "; "),
        clean.to_uppercase(),
        quoted,
    ];
    let padded = [format!("\u{feff}\n{clean}\n,,,,,\n"), clean.trim_end().into()];
    for bytes in texts.into_iter().chain(padded).map(String::into_bytes).chain([utf16]) {
        shell.write("t.csv", bytes);
        let result = &shell.json(&["replay", "t.csv", "--config", "sim.toml"])[0];
        assert_eq!((&result["allocations"], &result["peak_live_bytes"]), (&110.into(), &145039583.into()));
        assert!(result["skipped"].as_object().unwrap().is_empty());
    }
}

#[test]
fn what_a_log_cannot_use_is_counted() {
    let shell = Shell::new();
    let rows =
        "1,0,free,0x9,8,0\n1,0,allocate failure,(nil),99,0\n2,0,allocate,0x1,8,(nil)\n1,0,allocate,0x1,16,0\n1,0,allo";
    shell.write("t.csv", format!("{HEADER}{rows}"));
    let result = &shell.json(&["replay", "t.csv", "--config", "sim.toml"])[0];
    assert_eq!((&result["allocations"], &result["peak_live_bytes"]), (&2.into(), &16.into()));
    assert_eq!(result["skipped"].as_object().unwrap().values().collect::<Vec<_>>(), [1, 1, 1, 1]);
}

#[test]
fn bad_input_is_status_2_and_names_the_file_the_line_and_the_cause() {
    let shell = Shell::new();
    for line_end in ["\n", "\r\n", "\r"] {
        shell.write(
            "t.csv",
            format!("{HEADER}\n1,0,allocate,0x1,8,0\n1,0,allocate,0x2,1.3E+10,0\n").replace('\n', line_end),
        );
        shell.fails(&["replay", "t.csv"], 2, "t.csv:4: Size is \"1.3E+10\"");
    }
    let packed = std::fs::read(shared_trace("gpt2_train.csv.gz")).unwrap();
    let open_quote = format!("{HEADER}\"{}", "x".repeat(3 << 20));
    for (bytes, expected) in [
        (&b"a,b\n1,2\n"[..], "t.csv:1: no Action column"),
        (HEADER.as_bytes(), "no allocations"),
        (&packed[..9000], "t.csv:"),
        (open_quote.as_bytes(), "1 MiB"),
    ] {
        shell.write("t.csv", bytes);
        shell.fails(&["replay", "t.csv"], 2, expected);
    }
    std::fs::File::create(shell.0.path().join("big.csv")).unwrap().set_len(3 << 30).unwrap();
    shell.fails(&["replay", "big.csv"], 2, "at most 2 GiB");
    shell.fails(&["replay", "absent.csv"], 2, "absent.csv");
    shell.fails(&["replay", "--pool", "strem"], 2, "did you mean `stream`");
    shell.fails(&["replay", "--limit", "lots"], 2, "not a size");
}

#[test]
fn a_failed_run_is_status_1_and_a_named_provider_is_never_replaced() {
    let shell = Shell::new();
    shell.fails(&["replay", "--pool", "stream", "--limit", "1GiB"], 1, "a limit of 1.00 GiB");
    shell.write("cuda.toml", shell.run(&["preset", "cuda"]).1);
    assert_eq!(shell.json(&["check", "cuda.toml"])["pools"]["main"]["stitch"], true);
    let (status, output, errors) = shell.run(&["replay", "--config", "cuda.toml"]);
    assert!(
        status == 1 && output.is_empty() && errors.lines().count() == 1 && errors.contains("provider `gpu`"),
        "{errors}"
    );
}

#[test]
fn devices_and_completions() {
    let shell = Shell::new();
    assert!(shell.json(&["devices"]).as_array().unwrap().iter().any(|device| device["kind"] == "sim"));
    assert!(shell.run(&["completions", "bash"]).1.contains("--verify"));
}

#[test]
fn bench_reports_each_pool_beside_its_provider() {
    let shell = Shell::new();
    let rows = shell.json(&["bench", "--config", "sim.toml", "--threads", "3", "--workload", "fixed,handoff"]);
    let names: Vec<_> = rows
        .as_array()
        .unwrap()
        .iter()
        .map(|row| (row["pool"].as_str().unwrap(), row["threads"].as_u64().unwrap()))
        .collect();
    assert_eq!(names, [("(raw provider)", 3), ("main", 3), ("(raw provider)", 4), ("main", 4)]);
    assert!(rows[1]["p999_ns"].as_u64() >= rows[1]["p50_ns"].as_u64() && rows[1]["peak_held_bytes"].as_u64() > Some(0));
    shell.write("small.toml", format!("{SIM}limit = '4MiB'"));
    shell.fails(&["bench", "--config", "small.toml", "--workload", "large"], 1, "large on main: out of memory");
}

#[test]
fn import_ur_follows_the_settings_rules() {
    let shell = Shell::new();
    let import = |setting| {
        assert_eq!(shell.run(&["import-ur", setting, "-o", "ur.toml"]).0, 0);
        shell.json(&["check", "ur.toml"])
    };
    let limits = |config: &Value, pool: &str| {
        ["max_poolable_size", "capacity", "slab_min_size"]
            .map(|key| config["pools"][pool][key].to_string().replace('"', ""))
    };
    let config = import("1;32M;host:1M,4,64K;device:1M,4,64K;shared:0,0,2M");
    assert_eq!(
        (&config["shared_limits"]["all"], &config["providers"]["shared"]["memory"]),
        (&"32MiB".into(), &"managed".into())
    );
    assert_eq!(
        [limits(&config, "host"), limits(&config, "read_only_shared")],
        [["1MiB", "4", "64KiB"], ["4MiB", "4", "2MiB"]]
    );
    let config = import("export UR_L0_USM_ALLOCATOR=\";;device:8m,9;,7; Device:,,1m;\"");
    assert_eq!([limits(&config, "device"), limits(&config, "shared")], [["8MiB", "7", "1MiB"], ["0B", "7", "2MiB"]]);
    assert_eq!(import("0")["pools"]["device"]["kind"], "proxy");
    shell.fails(
        &["import-ur", "1;;devise:1M"],
        2,
        "part 3, \"devise:1M\": \"devise\" is not a memory type; did you mean `device`",
    );
    shell.fails(&["import-ur", "1;lots"], 2, "not a size");

    // Unified Runtime goes by position: the first part is a flag, the second a size, and only the rest are limits.
    let config = import("1;host:1M;32M");
    assert!(config["shared_limits"].is_null());
    assert_eq!([limits(&config, "host"), limits(&config, "shared")], [["32MiB", "4", "64KiB"], ["32MiB", "0", "2MiB"]]);
    for ignored in ["host:1M,4,64K", "1;1M,9", "1;32MiB", "1;;host:1MB"] {
        assert_eq!(import(ignored), import(""));
        shell.fails(&["import-ur", ignored], 0, "is ignored, as in Unified Runtime");
    }
    assert_eq!(import("2")["pools"]["device"]["min_bucket_size"], "512B");
}

#[test]
fn stress_runs_each_pool_of_a_config_under_its_limit() {
    let shell = Shell::new();
    let pools = "pools.device = { provider = 'gpu', limit = '32MiB' }\npools.host.provider = 'ram'\n";
    shell.write("two.toml", format!("providers.gpu.kind = 'sim'\nproviders.ram.kind = 'os'\n{pools}"));
    let (status, text, errors) =
        shell.run(&["stress", "--config", "two.toml", "--seconds", "1", "--seed", "7", "--json"]);
    let outcomes: Vec<Value> = serde_json::from_str(&text).unwrap();
    assert_eq!((status, outcomes.len()), (0, 2), "{errors}");
    assert!(outcomes.iter().all(|outcome| outcome["seed"] == 7 && outcome["error"].is_null()));
    assert_eq!(shell.run(&["stress", "--seconds", "0"]).0, 2);
}

#[test]
fn stress_sleeps_and_uses_both_contracts() {
    let arguments = ["stress", "--pool", "stream", "--threads", "16", "--seconds", "2", "--seed", "7", "--json"];
    let (status, text, errors) = Shell::new().run(&arguments);
    assert_eq!(status, 0, "{errors}");
    let count = |key: &str| serde_json::from_str::<Value>(&text).unwrap()[0][key].as_u64().unwrap();
    assert!(count("sleeps") > 0 && (1..count("operations")).contains(&count("owner_stream")), "{text}");
}

#[test]
fn run_refuses_a_config_that_it_cannot_use() {
    let shell = Shell::new();
    shell.write("wrong.toml", "[providers.gpu]\nkind = 'cdua'");
    for (config, cause) in
        [("sim.toml", "no pool on CUDA"), ("wrong.toml", "wrong.toml:2"), ("missing.toml", "missing.toml")]
    {
        let (status, _, errors) = shell.run(&["run", "--config", config, "--", "true"]);
        assert!(status == 2 && errors.contains(cause), "{errors}");
    }
    assert_eq!(shell.run(&["run"]).0, 2);
}
