//! Native stacks and labels in a trace, and what a report makes of call sites.
#![cfg(feature = "cli")]

use crate::snapshots::with_snapshot;
use crate::support::*;
use serde_json::{Value, json};
use std::io::Read;
use umpool::trace::{Replayer, Reporter, Trace};
use umpool::{Label, Limit, Recorder};

#[test]
fn a_leak_is_named_by_its_line_in_either_kind_of_recording() {
    for events in [0, 50] {
        let folder = tempfile::tempdir().unwrap();
        let (path, pool) = (folder.path().join("t.csv"), on_sim(stream_pool().limit(Limit::Bytes(GIB))));
        let pool = Recorder::new(&path).flight_recorder(events).call_sites(true).record(pool).unwrap();
        let (_job, mut lines) = (Label::new("<job>"), [0; 2]);
        lines[0] = (pool.alloc(300 * MIB, 0).unwrap(), line!()).1;
        loop {
            let _step = Label::new("step\t1");
            let Ok(borrowed) = pool.alloc(100 * MIB, 0) else { break };
            lines[1] = (pool.alloc(20 * MIB, 0).is_ok(), line!()).1;
            unsafe { pool.free(borrowed) }.unwrap();
            if pool.stats().out_of_memory_errors > 0 {
                break;
            }
            // So slow a job has every stack kept.
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        drop(pool);
        assert!(std::fs::read_to_string(&path).unwrap().lines().all(|row| row.split(',').count() == 6));
        let traces = Trace::open(&path).unwrap();
        let report = Reporter::new(&traces).run().unwrap();
        let (summary, [weights, leak]) = (report.summary(), lines.map(|line| format!("call_sites.rs:{line} in ")));
        let row = |parts: &[&str]| summary.lines().position(|line| parts.iter().all(|part| line.contains(part)));
        assert!(row(&["620.00 MiB", "%", &leak]).unwrap() < row(&["300.00 MiB", "%", &weights]).unwrap(), "{summary}");
        assert!(
            summary.matches("as a leak does").count() == 1 && row(&["as a leak does", &leak]).is_some(),
            "{summary}"
        );
        assert!(row(&["720.00 MiB", "<job>/step 1"]).is_some() && !report.html().contains("<job>"), "{summary}");

        let (mut packed, mut profile) = (Vec::new(), Vec::new());
        report.write_pprof(&mut packed).unwrap();
        flate2::read::GzDecoder::new(&packed[..]).read_to_end(&mut profile).unwrap();
        assert!(
            ["inuse_space", "call_sites.rs", "<job>"]
                .iter()
                .all(|text| String::from_utf8_lossy(&profile).contains(text))
        );
        let outcome = Replayer::new(&traces[0]).verify(true).run(&*on_sim(stream_pool()));
        assert!(outcome.is_verified && outcome.peak_held_bytes >= 1020 * MIB);
    }
}

#[test]
fn a_new_recording_drops_the_notes_of_the_last_and_makes_none_unasked() {
    let folder = tempfile::tempdir().unwrap();
    for (call_sites, files) in [(true, 2), (false, 1)] {
        let recorder = Recorder::new(folder.path().join("t.csv")).call_sites(call_sites);
        recorder.record(on_sim(stream_pool())).unwrap().alloc(MIB, 0).unwrap();
        assert_eq!(folder.path().read_dir().unwrap().count(), files);
    }
}

/// A PyTorch job, as its snapshot.
#[derive(Default)]
struct Job(Vec<Value>);

impl Job {
    fn add(&mut self, action: &str, mib: u64, line: u32, is_in_the_model: bool) -> Value {
        let library = |name| json!({"filename": "/v/site-packages/torch/nn/module.py", "line": 9, "name": name});
        let inner =
            if is_in_the_model { vec![library("linear"), library("forward"), library("_call_impl")] } else { vec![] };
        let frames = [inner, vec![json!({"filename": "train.py", "line": line, "name": "<module>"})]].concat();
        self.0.push(json!({"action": action, "addr": self.0.len() + 1, "size": mib << 20, "frames": frames}));
        self.0[self.0.len() - 1].clone()
    }

    /// The input is from line 2, and the activations from line 3.
    fn step(&mut self, mib: u64, layers: usize, keeps: bool) {
        let blocks: Vec<_> =
            (0..=layers).map(|layer| self.add("alloc", mib, 2 + layer.min(1) as u32, layer > 0)).collect();
        let free = |block: &Value| json!({"action": "free_completed", "addr": block["addr"], "size": block["size"]});
        self.0.extend(blocks.iter().filter(|_| !keeps).map(free));
    }

    fn verdict(mut self, mib: u64) -> String {
        self.add("oom", mib, 3, true);
        with_snapshot(json!({"device_traces": [self.0]})).run(&["report", "s.pickle"]).1
    }
}

#[test]
fn a_leak_an_outsized_batch_and_a_model_that_never_fitted_are_told_apart() {
    for (steps, keeps, last_mib, expected) in [
        (9, true, 8, [true, false]),
        (9, false, 80, [false, true]),
        (0, false, 80, [false; 2]),
        (9, false, 8, [false; 2]),
    ] {
        let mut job = Job::default();
        (0..20).for_each(|_| drop(job.add("alloc", 16, 1, false)));
        (0..steps).for_each(|_| job.step(8, 30, keeps));
        job.step(last_mib, 25, true);
        let verdict = job.verdict(last_mib);
        let says = [
            "What train.py:3 in <module> allocates grows",
            "outsized: train.py:3 in <module> asks for 80.00 MiB, which is 10.0 times",
        ];
        assert_eq!(says.map(|text| verdict.contains(text)), expected, "{verdict}");
        assert_eq!([verdict.contains("leak"), verdict.contains("outsized")], expected, "{verdict}");
        assert!(!verdict.contains("What train.py:1 "), "{verdict}");
    }
}
