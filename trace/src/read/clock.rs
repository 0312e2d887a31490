//! The times in a log.

const SECOND: i64 = 1_000_000;
const DAY: i64 = 24 * 3600 * SECOND;
/// A clock goes back an hour in autumn. A longer step back is a new day.
const LONGEST_STEP_BACK: i64 = 2 * 3600 * SECOND;
/// Rows of different threads may be out of order by a little, across midnight too.
const DISORDER: i64 = 60 * SECOND;

/// `HH:MM:SS.ffffff`, the same with a colon or a comma before the fraction, or seconds.
fn microseconds(field: &[u8]) -> Option<i64> {
    let text = str::from_utf8(field).ok()?;
    let (whole, fraction) = match text.rsplit_once([':', ',']) {
        Some((whole, digits)) if text.contains(',') || whole.matches(':').count() == 2 => {
            (whole, digits.parse::<u64>().ok()? as f64 / 10f64.powi(digits.len() as i32))
        }
        _ => (text, 0.0),
    };
    let add = |seconds: f64, part: &str| Some(seconds * 60.0 + part.parse::<f64>().ok()?);
    let seconds = whole.split(':').try_fold(0.0, add)? + fraction;
    (0.0..1e12).contains(&seconds).then(|| (seconds * 1e6).round() as i64)
}

/// Makes times of day count on past midnight.
#[derive(Default)]
pub(super) struct Clock {
    last: Option<i64>,
    days: i64,
}

impl Clock {
    /// Microseconds from an arbitrary start.
    pub(super) fn read(&mut self, field: &[u8]) -> Option<u64> {
        let time = microseconds(field)?;
        let is_of_a_day = field.contains(&b':') && time < DAY;
        match self.last.replace(time).filter(|&last| is_of_a_day && last < DAY).map(|last| time - last) {
            Some(step) if step < -LONGEST_STEP_BACK => self.days += 1,
            Some(step) if step > DAY - DISORDER => self.days -= 1,
            _ => {}
        }
        Some((time + (self.days + 1) * DAY).max(0) as u64)
    }
}

#[test]
fn times_count_on_past_midnight_and_not_for_disorder() {
    for (rows, expected_ms) in [
        ("09:14:07:250000 09:14:08:100000 09:14:09.75 09:14:10,5", [850, 2500, 3250]),
        ("23:59:58.500000 23:59:59:500000 00:00:20.500000 23:00:20.5", [1000, 22_000, 82_822_000]),
        ("23:59:59.0 00:00:00.1 23:59:59.9 00:00:01.0", [1100, 900, 2000]),
        ("12:00:01.0 12:00:00.5 12:00:02.0 09:00:01.0", [-500, 1000, 75_600_000]),
        ("00:00:00.5 23:59:59.9 00:00:01.5 30:00:00.5", [-600, 1000, 108_000_000]),
        ("2.5 2.75 3.125e1 9000", [250, 28_750, 8_997_500]),
    ] {
        let mut clock = Clock::default();
        let times: Vec<_> = rows.split(' ').map(|row| clock.read(row.as_bytes()).unwrap() as i64).collect();
        assert_eq!([1, 2, 3].map(|row| (times[row] - times[0]) / 1000), expected_ms, "{rows}");
    }
}
