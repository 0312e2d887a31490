//! `--explain`: runs a program with flight recorders, and says why it has run out of memory.
//!
//! The program is a child, so it may crash as it runs out, and every process that it starts is covered too.

use crate::output;
use std::collections::BTreeMap;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::{Duration, SystemTime};
use umpool::trace::{Reporter, Trace};
use umpool::{Error, Result};

/// A program that lives this long after a failure is told of it meanwhile. One that is ending has its own say first.
const PATIENCE: Duration = Duration::from_secs(10);
/// What a supervisor or a batch system may send.
const PASSED_ON: [i32; 6] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2];

/// Keeps the trace and its report in the working folder or, if that cannot be written, in the temporary one.
fn explain(recorded: &Path) -> Result<()> {
    let name = Path::new(&format!("umpool-oom-{}", recorded.file_name().unwrap_or_default().display())).to_owned();
    let keep = |kept: PathBuf| {
        std::fs::copy(recorded, &kept)?;
        Trace::notes_of(recorded).map(|notes| std::fs::copy(notes, kept.with_extension("csv.notes"))).transpose()?;
        std::path::absolute(kept)
    };
    let kept = keep(name.clone()).or_else(|_| keep(std::env::temp_dir().join(&name)));
    let kept = kept.map_err(|error| output::unwritable(&name, error))?;
    // The original has the time of its recording.
    let (traces, page) = (Trace::open(recorded)?, kept.with_extension("html"));
    let report = Reporter::new(&traces).run()?;
    output::note("");
    format!("umpool: out of memory in process {}", report.summary()).lines().for_each(output::note);
    output::save(&page, report.html())?;
    output::note(format_args!("  The report is {}, and the trace is beside it.", page.display()));
    Ok(())
}

/// The flight recorders' folder, and when each file that has been explained was written.
struct Recordings {
    folder: tempfile::TempDir,
    explained: BTreeMap<PathBuf, SystemTime>,
}

impl Recordings {
    /// While the program runs, each recorder is explained only once.
    fn look(&mut self, has_ended: bool) {
        let entries = self.folder.path().read_dir().into_iter().flatten().flatten();
        let mut paths: Vec<_> =
            entries.map(|entry| entry.path()).filter(|path| path.extension() == Some("csv".as_ref())).collect();
        paths.sort();
        for path in paths {
            let Some(written) =
                path.metadata().ok().filter(|about| about.len() > 0).and_then(|about| about.modified().ok())
            else {
                continue;
            };
            let is_due = match self.explained.get(&path) {
                Some(&known) => has_ended && known != written,
                None => has_ended || written.elapsed().is_ok_and(|age| age > PATIENCE),
            };
            if is_due {
                explain(&path)
                    .unwrap_or_else(|error| output::note(format_args!("umpool: no report was made: {error}")));
                self.explained.insert(path, written);
            }
        }
    }
}

fn signal_set(signals: impl IntoIterator<Item = i32>) -> libc::sigset_t {
    // SAFETY: zeros are an empty set.
    let mut set = unsafe { std::mem::zeroed() };
    // SAFETY: the set is writable.
    signals.into_iter().for_each(|signal| _ = unsafe { libc::sigaddset(&mut set, signal) });
    set
}

/// Waits a second at most for one of some blocked signals. Gives it if a process has sent it: the terminal's reach the
/// program by themselves.
fn next_signal(signals: &libc::sigset_t) -> Option<i32> {
    // SAFETY: zeros are valid for the plain C type, which the call fills.
    unsafe {
        let mut about: libc::siginfo_t = std::mem::zeroed();
        let signal = libc::sigtimedwait(signals, &mut about, &libc::timespec { tv_sec: 1, tv_nsec: 0 });
        (PASSED_ON.contains(&signal) && about.si_code != libc::SI_KERNEL).then_some(signal)
    }
}

fn exit_as(status: ExitStatus) -> ! {
    if let Some(signal) = status.signal() {
        // SAFETY: these only make this process end by the same signal, with no core file of its own.
        unsafe {
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            libc::signal(signal, libc::SIG_DFL);
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &signal_set([signal]), std::ptr::null_mut());
            libc::raise(signal);
        }
    }
    std::process::exit(status.code().unwrap_or(1))
}

/// It returns only if the program cannot start.
pub fn run(command: &mut Command) -> Result<()> {
    let folder = tempfile::Builder::new()
        .prefix("umpool-")
        .tempdir()
        .map_err(|error| output::unwritable(&std::env::temp_dir(), error))?;
    command.env("UMPOOL_EXPLAIN", folder.path());
    let (signals, mut mask) = (signal_set(PASSED_ON.into_iter().chain([libc::SIGCHLD])), signal_set([]));
    // SAFETY: the sets are valid, and the child makes only calls that are allowed after a fork.
    unsafe {
        // If that signal were ignored, the child's status would be lost.
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals, &mut mask);
        command.pre_exec(move || {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            libc::pthread_sigmask(libc::SIG_SETMASK, &mask, std::ptr::null_mut());
            Ok(())
        });
    }
    let program = Path::new(command.get_program()).display().to_string();
    let failed = |error| Error::input(format!("{program}: {error}"));
    let (mut child, mut recordings) =
        (command.spawn().map_err(failed)?, Recordings { folder, explained: BTreeMap::new() });
    loop {
        if let Some(status) = child.try_wait().map_err(failed)? {
            recordings.look(true);
            drop(recordings);
            exit_as(status);
        }
        recordings.look(false);
        // SAFETY: the child has not been waited for, so the number is still its own.
        next_signal(&signals).map(|signal| unsafe { libc::kill(child.id() as i32, signal) });
    }
}
