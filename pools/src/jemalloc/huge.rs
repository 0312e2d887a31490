//! Keeps the program from waiting for huge pages where they are slow to come.
//!
//! A fresh one usually takes a tenth of the time of as many small pages. But it takes several times as long if the kernel
//! must compact memory for it, or if a virtual machine must fetch it from its host. So the first page of a chunk is timed.
//! If it is slow, the chunk is filled in small pages, and the kernel is then asked to join them in the background.

use super::chunks::Chunks;
use crate::source::{Chunk, pointer};
use std::time::{Duration, Instant};
use umpool_providers::sys;

/// About twice what 2 MiB take in small pages.
const SLOW: Duration = Duration::from_millis(2);

/// Makes the first huge page of a new chunk resident, and says whether that was slow. No lock should be held.
pub(super) fn is_slow_to_start(chunk: &Chunk) -> bool {
    let began = Instant::now();
    sys::populate(pointer(chunk.address), sys::page_size());
    began.elapsed() > SLOW
}

/// The address of the one chunk that is being filled in small pages.
#[derive(Default)]
pub(super) struct Postponed(Option<usize>);

impl Postponed {
    /// Takes note of a chunk that has been timed. The heap has needed it, so the one before is full.
    pub(super) fn pass_to(&mut self, chunks: &Chunks, chunk: &Chunk, is_slow: bool) {
        let advise = |chunk: &Chunk, is_huge| sys::advise_huge(pointer(chunk.address), chunk.size, is_huge);
        self.0.and_then(|address| chunks.holding(address)).inspect(|full| advise(full, true));
        self.0 = is_slow.then(|| advise(chunk, false)).map(|()| chunk.address);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{params::Values, source::Source};
    use umpool_providers::{ProviderKind, ProviderParams};

    /// Whether the mapping that starts at or below the chunk has the advice for huge pages.
    fn is_huge(chunk: &Chunk) -> bool {
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let start = |line: &str| usize::from_str_radix(line.split_once('-')?.0, 16).ok();
        let below = maps.lines().take_while(|line| start(line).is_none_or(|start| start <= chunk.address));
        below.filter(|line| line.starts_with("VmFlags")).last().unwrap().contains(" hg")
    }

    #[test]
    fn a_slow_chunk_gets_huge_pages_once_it_is_full() {
        let os = ProviderParams::new(ProviderKind::Os).build().unwrap();
        let source = Source::new(os, &Values::default(), None).unwrap();
        let (mut chunks, mut postponed) = (Chunks::new(), Postponed::default());
        let mut taken = Vec::new();
        let has_huge_pages = std::path::Path::new("/sys/kernel/mm/transparent_hugepage").exists();
        for is_slow in [true, true, false, true] {
            let chunk = source.take(2 * sys::HUGE_PAGE, sys::HUGE_PAGE).unwrap();
            chunks.insert(chunk).unwrap();
            postponed.pass_to(&chunks, &chunk, is_slow);
            assert_eq!(is_huge(&chunk), has_huge_pages && !is_slow);
            assert!(taken.iter().all(|full| is_huge(full) == has_huge_pages));
            taken.push(chunk);
        }
        // An address that the heap no longer has may be anyone's.
        chunks.replace(taken[3].address, taken[2]);
        postponed.pass_to(&chunks, &taken[2], false);
        assert!(!is_huge(&taken[3]));
    }
}
