//! The store over `sim`, which is a fake driver that notes every misuse.

use super::*;
use crate::stream::terms::ViewId;
use umpool_providers::sim::Sim;
use umpool_providers::{ProviderKind, ProviderParams};

const MIB: usize = 1 << 20;

fn open(has_pages: bool) -> (Store, Arc<Source>) {
    let (device, values) = (ProviderParams::new(ProviderKind::Sim).build().unwrap(), Values::default());
    let source = Arc::new(Source::new(device, &values, None).unwrap());
    (Store::new(source.clone(), Arc::new(Starts::new().unwrap()), &values, has_pages.then_some(2 * MIB)), source)
}

fn growth(zone: Zone, at: Option<usize>, bytes: usize) -> Growth {
    Growth { zone, at, bytes, block: bytes, align: UNIT }
}

#[test]
fn a_run_extends_the_last_and_domains_and_zones_do_not_mingle() {
    let (store, _) = open(true);
    let first = store.grow(DomainId::FIRST, growth(Zone::Large, None, 10 * MIB)).unwrap();
    let others =
        [(0, Zone::Small), (1, Zone::Large)].map(|(id, zone)| store.grow(DomainId::at(id), growth(zone, None, MIB)));
    let next = store.grow(DomainId::FIRST, growth(Zone::Large, Some(first.range.end), 400 * MIB)).unwrap();
    assert_eq!((next.range.start, next.range.len(), next.pages.iter().sum()), (first.range.end, 400 * MIB, 400 * MIB));
    assert!(next.pages.len() <= 17 && others.iter().flatten().all(|run| run.pages == [2 * MIB]));
    store.validate();
}

#[test]
fn a_view_may_start_inside_a_page_and_its_addresses_are_used_again() {
    let (store, source) = open(true);
    let (sim, start) = (
        Sim::of(&*source.provider).unwrap(),
        store.grow(DomainId::FIRST, growth(Zone::Large, None, 8 * MIB)).unwrap().range.start,
    );
    let runs = vec![start + 5 * MIB..start + 8 * MIB, start..start + 2 * MIB];
    let address = store.map_view(&runs).unwrap();
    let expected = runs.iter().flat_map(|run| sim.physical(pointer(run.start), run.len()).unwrap());
    assert_eq!(sim.physical(pointer(address), 5 * MIB), Some(expected.collect()));
    for (keep, runs) in [(3 * MIB, runs.clone()), (0, runs[..1].to_vec())] {
        store.cut_view(&Cut { view: ViewId::default(), address, runs, keep }).unwrap();
        assert!(sim.physical(pointer(address), keep).is_some() && sim.physical(pointer(address), keep + 1).is_none());
        store.validate();
    }
    assert_eq!((store.map_view(&runs).unwrap(), sim.violations()), (address, vec![]));
}

#[test]
fn any_one_call_may_fail_and_nothing_is_lost() {
    for (has_pages, kind) in
        [true, false].into_iter().flat_map(|has| [(has, ErrorKind::Native), (has, ErrorKind::OutOfMemory)])
    {
        for skip in 0..40 {
            let (store, source) = open(has_pages);
            let sim = Sim::of(&*source.provider).unwrap();
            sim.fail_call(skip, kind);
            let grow =
                |zone| store.grow(DomainId::FIRST, growth(zone, None, 6 * MIB)).inspect_err(|_| store.validate());
            let runs = Zone::ALL.map(|zone| grow(zone).or_else(|_| grow(zone)).unwrap());
            store
                .release(runs.into())
                .inspect_err(|_| store.validate())
                .or_else(|_| store.release(store.take_spare()))
                .unwrap();
            store.validate();
            drop(store);
            assert_eq!((sim.usage().used_bytes, sim.usage().reserved_bytes, sim.violations()), (0, 0, vec![]));
        }
    }
}
