use super::*;

impl Tag for u32 {
    fn merge(self, other: Self) -> Self {
        self | other
    }
}

const UNIT: usize = 4096;
const UNITS: usize = 4096;

/// Checks every link, and that holes are exactly the maximal runs of one lane in `model`.
fn validate(fit: &Fit<u32>, model: &[Option<LaneId>]) {
    fit.validate();
    for lane in [0, 1].map(LaneId) {
        let mut holes: Vec<_> = fit.largest_first(lane).map(|id| (fit[id].address, fit[id].size)).collect();
        holes.sort();
        let (mut expected, mut at) = (Vec::new(), 0);
        for run in model.chunk_by(|a, b| a == b) {
            expected.extend((run[0] == Some(lane)).then_some((at, run.len() * UNIT)));
            at += run.len() * UNIT;
        }
        assert_eq!(holes, expected);
        assert_eq!(fit.largest(lane), expected.iter().map(|hole| hole.1).max().unwrap_or(0));
    }
}

#[test]
fn random_operations_match_a_model() {
    let mut rng = fastrand::Rng::with_seed(1);
    let (mut fit, mut model, mut taken) = (Fit::<u32>::new().unwrap(), vec![Some(LaneId(0)); UNITS], Vec::new());
    fit.prepare(1).unwrap();
    let (lanes, all) = ([(); 2].map(|()| fit.add_lane().unwrap()), fit.add(0, UNITS * UNIT));
    fit.give(all, lanes[0], 0);
    for _ in 0..5000 {
        fit.prepare(2).unwrap();
        let (lane, size, align) = (lanes[rng.usize(..2)], rng.usize(1..100) * UNIT, UNIT << rng.u32(0..4));
        let found = match rng.u32(0..4) {
            0 => fit.find(lane, size).map(|hole| fit.take_front(hole, size)),
            1 => {
                fit.search(lane, size, align).map(|(hole, at)| (assert_eq!(at % align, 0), fit.take(hole, at, size)).1)
            }
            _ => None,
        };
        if let Some(id) = found {
            let units = &mut model[fit[id].address / UNIT..fit[id].end() / UNIT];
            assert!(units.len() == size / UNIT && units.iter().all(|unit| *unit == Some(lane)));
            units.fill(None);
            taken.push(id);
        } else if !taken.is_empty() && rng.bool() {
            let (id, tag) = (taken.swap_remove(rng.usize(..taken.len())), 1 << rng.u32(0..32));
            model[fit[id].address / UNIT..fit[id].end() / UNIT].fill(Some(lane));
            let hole = fit.give(id, lane, tag);
            assert_eq!(fit[hole].tag & tag, tag);
        }
        validate(&fit, &model);
    }
}
