//! C programs with the preload and without, on the fake driver and on a GPU.

use std::path::PathBuf;
use std::process::Command;

const CASES: [&str; 9] = ["errors", "waits", "streams", "captures", "pools", "room", "exports", "contexts", "threads"];
const WAYS: [&str; 4] = ["linked", "dlsym", "proc", "per_thread"];

/// A library that Cargo has built beside this test.
fn built(name: &str) -> PathBuf {
    std::env::current_exe().unwrap().with_file_name(name)
}

struct Rig(tempfile::TempDir);

impl Rig {
    fn empty() -> Self {
        let rig = Self(tempfile::tempdir().unwrap());
        rig.write("driver.h", include_str!("driver.h"));
        rig.write("meaning.c", include_str!("meaning.c"));
        rig.write("bystander.c", include_str!("bystander.c"));
        rig
    }

    fn new(is_fake: bool) -> Self {
        let rig = Self::empty();
        std::os::unix::fs::symlink(built("libfake_cuda.so"), rig.0.path().join("libcuda.so.1")).unwrap();
        rig.compile("meaning.c -o loaded");
        rig.compile("meaning.c -o linked -DLINKED -Wl,--no-as-needed -L. -l:libcuda.so.1");
        (!is_fake).then(|| std::fs::remove_file(rig.0.path().join("libcuda.so.1")).unwrap());
        rig
    }

    fn write(&self, name: &str, text: &str) {
        std::fs::write(self.0.path().join(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    /// Its output and errors, once it has succeeded.
    fn output(&self, command: &mut Command) -> String {
        let path = format!("{}:{}", self.0.path().display(), std::env::var("LD_LIBRARY_PATH").unwrap_or_default());
        let output = command.current_dir(&self.0).env("LD_LIBRARY_PATH", path).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.status.success(), "{command:?}: {}\n{text}", output.status);
        text
    }

    fn compile(&self, arguments: &str) {
        self.output(Command::new("cc").args(arguments.split(' ')).args(["-Wno-int-conversion", "-ldl", "-lpthread"]));
    }

    fn case(&self, way: &str, case: &str) -> Command {
        let mut command = Command::new(self.0.path().join(if WAYS[1..].contains(&way) { "loaded" } else { way }));
        command.arg(case).env("WAY", way);
        command
    }

    fn pooled(&self, way: &str, case: &str, variables: &[(&str, &str)]) -> String {
        self.output(self.case(way, case).env("LD_PRELOAD", built("libumpool_cuda.so")).envs(variables.iter().copied()))
    }

    fn compare(&self, way: &str, case: &str, config: &str) {
        self.write("trace.csv", "");
        self.write("pools.toml", config);
        let pooled = self.pooled(way, case, &[("UMPOOL_TRACE", "trace.csv"), ("UMPOOL_CONFIG", "pools.toml")]);
        let own = self.output(&mut self.case(way, case));
        let differences: Vec<_> = own.lines().zip(pooled.lines()).filter(|(own, pooled)| own != pooled).collect();
        assert!(own == pooled, "{case}, {way}, {config}: the driver and umpool say {differences:#?}");
        assert!(self.read("trace.csv").contains(",allocate,"), "{case}, {way}: the pools served nothing");
    }

    fn check_caching(&self) {
        self.write("limit.toml", "providers.gpu.kind = 'cuda'\npools.main.limit = '330MiB'");
        for way in WAYS {
            assert_eq!(self.pooled(way, "caching", &[]), "cached: 1 1 1\nfitted: 20, full: 0\n");
            assert_eq!(
                self.pooled(way, "caching", &[("UMPOOL_CONFIG", "limit.toml")]),
                "cached: 1 1 1\nfitted: 6, full: 1\n"
            );
        }
    }
}

const DEFAULT: &str = "providers.gpu.kind = 'cuda'\n[pools.main]";

#[test]
fn calls_keep_their_meaning_however_they_are_found() {
    let rig = Rig::new(true);
    WAYS.iter().for_each(|way| CASES.iter().for_each(|case| rig.compare(way, case, DEFAULT)));
}

#[test]
fn other_kinds_of_pool_keep_the_order() {
    let rig = Rig::new(true);
    for kind in ["jemalloc", "disjoint", "proxy", "stream"] {
        let providers = "providers = { gpu.kind = 'cuda', ram = { kind = 'cuda', memory = 'host' } }";
        let pools = ["gpu", "ram"].map(|name| format!("pools.{name} = {{ kind = '{kind}', provider = '{name}' }}"));
        for case in ["streams", "contexts", "threads"] {
            rig.compare("proc", case, &format!("{providers}\n{}", pools.join("\n")));
        }
    }
}

#[test]
fn each_kind_of_block_is_cached_and_one_limit_covers_the_device() {
    let rig = Rig::new(true);
    assert_eq!(rig.output(&mut rig.case("dlsym", "caching")), "cached: 0 0 0\nfitted: 20, full: 0\n");
    rig.check_caching();
}

#[test]
fn a_wrong_config_is_reported_and_leaves_the_driver_in_charge() {
    let rig = Rig::new(true);
    rig.write("wrong.toml", "providers.gpu.kind = 'cuda'\npools.main.limt = 1");
    let text = rig.pooled("dlsym", "caching", &[("UMPOOL_CONFIG", "wrong.toml")]);
    assert!(text.starts_with("cached: 0 0 0\n") && text.matches("wrong.toml:2").count() == 1, "{text}");
}

#[test]
fn a_trace_has_both_kinds_of_block_and_outlasts_resets() {
    let rig = Rig::new(true);
    rig.pooled("proc", "contexts", &[("UMPOOL_TRACE", "trace.csv")]);
    let (trace, mut live) = (rig.read("trace.csv"), std::collections::HashSet::new());
    for row in trace.lines().skip(1).map(|row| row.split(',').collect::<Vec<_>>()) {
        assert!(if row[2] == "allocate" { live.insert(row[3]) } else { live.remove(row[3]) }, "{trace}");
    }
    let count = |mib: usize| trace.lines().filter(|row| row.contains(&format!(",{},", mib << 20))).count();
    assert_eq!((live.len(), count(300), count(600)), (1, 14, 8));

    rig.pooled("proc", "waits", &[("UMPOOL_TRACE", "trace.csv")]);
    let names = std::fs::read_dir(&rig.0).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    assert_eq!((rig.read("trace.csv"), names.filter(|name| name.ends_with("-0.csv")).count()), (trace, 1));
}

#[test]
fn a_program_without_cuda_notices_nothing() {
    let rig = Rig::empty();
    rig.compile("bystander.c -shared -fPIC -DLIBRARY -o wrapper.so");
    rig.compile("bystander.c -o bystander");
    let ours = built("libumpool_cuda.so").display().to_string();
    for (preload, wrapped) in [
        ("./wrapper.so".into(), 1),
        (format!("{ours}:./wrapper.so"), 1),
        (format!("./wrapper.so:{ours}"), 1),
        (ours, 0),
    ] {
        let mut command = Command::new("./bystander");
        command
            .arg("./wrapper.so")
            .env("LD_PRELOAD", preload)
            .env("UMPOOL_CONFIG", "missing")
            .env("UMPOOL_TRACE", "trace");
        assert_eq!(rig.output(&mut command), format!("{wrapped} 1 0 0 1 0\n"));
        assert!(!rig.0.path().join("trace").exists());
    }
}

/// One test, since its cases measure and fill the device.
#[test]
#[ignore = "needs a GPU and nvcc"]
fn calls_keep_their_meaning_on_a_gpu() {
    let rig = Rig::new(false);
    let ways = |case| if ["room", "contexts", "exports", "threads"].contains(&case) { &WAYS[2..3] } else { &WAYS[..] };
    let runs = CASES.into_iter().flat_map(|case| ways(case).iter().map(move |way| (way, case)));
    let failed: Vec<_> =
        runs.filter(|(way, case)| std::panic::catch_unwind(|| rig.compare(way, case, DEFAULT)).is_err()).collect();
    rig.check_caching();
    rig.write("runtime.cu", include_str!("runtime.cu"));
    for stream in ["legacy", "per-thread"] {
        rig.output(Command::new("nvcc").args(["-arch=native", "--default-stream", stream, "runtime.cu", "-o", stream]));
        rig.compare(stream, "", DEFAULT);
    }
    assert_eq!(failed, []);
}
