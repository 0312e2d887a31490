//! One event, and its row in RMM's layout.

use umpool_providers::Stream;

pub(super) const HEADER: &[u8] = b"Thread,Time,Action,Pointer,Size,Stream\n";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Action {
    Allocate,
    Free,
    /// A free whose stream the journal takes from the allocation.
    FreeOwned,
    Failure,
}

#[derive(Clone, Copy)]
pub(super) struct Entry {
    /// In ticks while it is in the queue, and from then on in microseconds since the trace began.
    pub time: u64,
    pub address: usize,
    pub size: usize,
    pub stream: Stream,
    pub thread: u32,
    pub action: Action,
    /// The numbers of two texts, or 0. In the journal, a free has those of its allocation.
    pub stack: u32,
    pub label: u32,
    /// The logarithm of the interval at which the stack was sampled.
    pub shift: u8,
}

/// What a row needs while it is made: the longest, and the eight bytes that are written at once.
pub(super) const ROW_ROOM: usize = 128;

/// 1 in each byte.
const ONES: u64 = u64::MAX / 255;

/// The values of a number's eight digits, one in each byte and the first in the lowest.
///
/// Each step halves all the groups of digits at once. A multiplication and a shift stand for each division.
#[inline(always)]
fn spread<const BASE: u64>(number: u64) -> u64 {
    let fours = (number / const { BASE.pow(4) }) | (number % const { BASE.pow(4) }) << 32;
    let high = (fours * (1u64 << 20).div_ceil(BASE * BASE)) >> 20 & 0xff_0000_00ff;
    let twos = high | (fours - high * BASE * BASE) << 16;
    let high = (twos * (1u64 << 10).div_ceil(BASE)) >> 10 & 0x000f_000f_000f_000f;
    high | (twos - high * BASE) << 8
}

/// Room for a row. With `write!`, the writer could not keep up with a pool.
struct Row<'a> {
    bytes: &'a mut [u8],
    len: usize,
}

impl Row<'_> {
    #[inline(always)]
    fn text(&mut self, text: &[u8]) {
        self.bytes[self.len..self.len + text.len()].copy_from_slice(text);
        self.len += text.len();
    }

    /// Appends a number of at most eight digits, padded with zeros to `width`.
    #[inline(always)]
    fn group<const BASE: u64>(&mut self, number: u64, width: u32) {
        let values = spread::<BASE>(number);
        let letters = if BASE > 10 { (values + 6 * ONES) >> 4 & ONES } else { 0 };
        let characters = values + u64::from(b'0') * ONES + letters * u64::from(b'a' - b'0' - 10);
        let unwanted = (values.trailing_zeros() / 8).min(8 - width);
        self.text(&(characters >> (8 * unwanted)).to_le_bytes());
        self.len -= unwanted as usize;
    }

    /// Appends any number, and `then`.
    #[inline(always)]
    fn number<const BASE: u64>(&mut self, number: u64, width: u32, then: &[u8]) {
        let step = const { BASE.pow(8) };
        let high = number / step;
        if high >= step {
            self.group::<BASE>(high / step, 1);
            self.group::<BASE>(high % step, 8);
        } else if high > 0 {
            self.group::<BASE>(high, 1);
        }
        self.group::<BASE>(number % step, if high > 0 { 8 } else { width });
        self.text(then);
    }
}

impl Entry {
    pub(super) fn append_to(self, text: &mut Vec<u8>) {
        let (start, seconds) = (text.len(), self.time / 1_000_000);
        text.extend_from_slice(&[0; ROW_ROOM]);
        let mut row = Row { bytes: &mut text[start..][..ROW_ROOM], len: 0 };
        row.number::<10>(self.thread.into(), 1, b",");
        row.number::<10>(seconds / 3600, 2, b":");
        let [minutes, seconds] = [seconds / 60 % 60, seconds % 60].map(|part| part as u8);
        row.text(&[b'0' + minutes / 10, b'0' + minutes % 10, b':', b'0' + seconds / 10, b'0' + seconds % 10, b'.']);
        row.group::<10>(self.time % 1_000_000, 6);
        match self.action {
            Action::Allocate => row.text(b",allocate,0x"),
            Action::Free | Action::FreeOwned => row.text(b",free,0x"),
            Action::Failure => row.text(b",allocate failure,0x"),
        }
        row.number::<16>(self.address as u64, 1, b",");
        row.number::<10>(self.size as u64, 1, b",0x");
        row.number::<16>(self.stream.as_raw().addr() as u64, 1, b"\n");
        let len = row.len;
        text.truncate(start + len);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_match_the_standard_formatter() {
        let mut rng = fastrand::Rng::with_seed(1);
        let random: Vec<_> = (0..100_000).map(|_| rng.u64(..) >> rng.u32(..64)).collect();
        let edges = (0..20).flat_map(|power| [10u64.pow(power) - 1, 10u64.pow(power)]).chain([u64::MAX]);
        for time in (0..70_000).chain(edges).chain(random) {
            let (mut text, size, thread, seconds) = (Vec::new(), time as usize, time as u32, time / 1_000_000);
            let stream = Stream::from_raw(std::ptr::without_provenance_mut(!size));
            Entry { time, address: size, size, stream, thread, action: Action::Free, stack: 0, label: 0, shift: 0 }
                .append_to(&mut text);
            let clock =
                format!("{:02}:{:02}:{:02}.{:06}", seconds / 3600, seconds / 60 % 60, seconds % 60, time % 1_000_000);
            assert_eq!(
                str::from_utf8(&text).unwrap(),
                format!("{thread},{clock},free,{size:#x},{size},{:#x}\n", !size)
            );
        }
    }
}
