//! What each parser must do with any bytes. The tests here try seeded damage, and `fuzz/` tries libFuzzer's.

use umpool::trace::Trace;
use umpool::{Config, ErrorKind, IpcHandle};

/// A trace is refused as bad input, or else each of its frees matches a live block and its totals add up.
pub fn trace(bytes: &[u8]) -> bool {
    let read = Trace::read("name", bytes);
    read.iter().flatten().for_each(Trace::validate);
    read.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::InvalidInput)).is_ok()
}

/// A setting is refused as bad input, or else gives a config with four pools.
pub fn setting(bytes: &[u8]) -> bool {
    let text = crate::import_ur::convert(&String::from_utf8_lossy(bytes)).map(|(text, _)| text);
    text.iter()
        .for_each(|text| assert_eq!(Config::parse(text).map(|config| config.pool_names().count()).ok(), Some(4)));
    text.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::InvalidInput)).is_ok()
}

/// A handle that is accepted is written the same way again. Its checksum is mended, so that damage gets past it.
pub fn handle(bytes: &[u8]) -> bool {
    let fields = &bytes[..bytes.len().saturating_sub(4)];
    let mended = [fields, &crc32fast::hash(fields).to_le_bytes()].concat();
    let (from_text, from_bytes) = (String::from_utf8_lossy(bytes).parse(), IpcHandle::from_bytes(&mended));
    from_bytes.iter().for_each(|handle| assert_eq!(handle.to_bytes()[..], mended));
    for handle in from_text.iter().chain(&from_bytes) {
        assert!(handle.size() <= handle.reach() && handle.to_string().parse().ok() == Some(*handle));
    }
    from_bytes.is_ok()
}

#[cfg(test)]
mod tests {
    /// Overwrites, repeats or cuts out a few parts of a sample, and expects some results to be accepted and some not.
    fn damage(sample: &[u8], rounds: usize, check: fn(&[u8]) -> bool) {
        let (mut rng, mut accepted) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..rounds {
            let mut bytes = sample.to_vec();
            for _ in 0..rng.usize(1..4) {
                let [at, from] = [(); 2].map(|()| rng.usize(..=bytes.len()));
                let cut = at..(at + rng.usize(..4)).min(bytes.len());
                match rng.u8(..3) {
                    0 => bytes[cut].fill(rng.u8(..)),
                    1 => drop(bytes.splice(cut, sample.iter().skip(from).take(rng.usize(..24)).copied())),
                    _ => drop(bytes.drain(cut)),
                }
            }
            accepted += usize::from(check(&bytes));
        }
        assert!(check(sample) && 0 < accepted && accepted < rounds, "{accepted} of {rounds}");
    }

    fn sample(name: &str) -> Vec<u8> {
        std::fs::read(format!("{}/traces/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
    }

    #[test]
    fn damaged_traces() {
        damage(&sample("mlp_snapshot.pickle"), 1500, super::trace);
        damage(&sample("rmm_cupy_sort.csv"), 1500, super::trace);
    }

    #[test]
    fn damaged_settings() {
        damage(b"1;32M;host:1M,4,64K;device:1M,4,64K;shared:0,0,2M", 10_000, super::setting);
    }

    #[test]
    fn damaged_handles() {
        damage(&[&b"ump\x01"[..], &[7; 44]].concat(), 20_000, super::handle);
    }
}
