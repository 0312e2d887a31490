//! A domain over a fake store, which only hands out numbers. Streams are those of `sim`.

use super::*;
use crate::Block;
use crate::strategy::Request;
use crate::stream::terms::{Cut, UNIT, prefix, total};
use std::collections::BTreeMap;
use std::ops::Range;
use umpool_providers::sim::Sim;
use umpool_providers::{ProviderKind, ProviderParams};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const PAGE: usize = 2 * MIB;

struct Fake {
    starts: Arc<Starts>,
    /// The next address of each zone, and of views.
    next: [usize; 3],
    /// The runs of each view, by its address.
    views: BTreeMap<usize, Vec<Range<usize>>>,
    errands: usize,
}

impl Outlook for Fake {
    fn granularity(&self) -> Option<usize> {
        Some(PAGE)
    }

    fn gap_at(&self, address: usize) -> usize {
        if self.next.contains(&address) { 1 << 38 } else { 0 }
    }

    fn room(&self) -> usize {
        usize::MAX
    }

    fn is_churning(&self) -> bool {
        false
    }

    fn view_load(&self) -> f64 {
        0.0
    }
}

impl Fake {
    fn addresses(&mut self, space: usize, size: usize) -> Range<usize> {
        self.next[space] += size;
        Zone::ALL.into_iter().for_each(|zone| self.starts.prepare(zone, self.next[space] - size, size).unwrap());
        self.next[space] - size..self.next[space]
    }

    fn cut(&mut self, domain: &mut Domain, cuts: Vec<Cut>) {
        for cut in cuts {
            self.views.insert(cut.address, prefix(&cut.runs, cut.keep).collect());
            domain.blocks().note_cut(&cut);
        }
    }

    fn alloc(&mut self, domain: &mut Domain, caller: Option<Caller<'_>>, size: usize) -> usize {
        let (mut want, mut runs) = (Want::new(Request { size, align: UNIT, may_overflow: false }), Vec::new());
        loop {
            let errand = match domain.place(caller, want, &mut runs, self).unwrap() {
                Ok(address) => return address,
                Err(errand) => errand,
            };
            self.errands += 1;
            match errand {
                Errand::Grow(Growth { zone, bytes, .. }) => {
                    let range = self.addresses(zone as usize, bytes.next_multiple_of(PAGE));
                    runs.push(Run { zone, pages: vec![PAGE; range.len() / PAGE], range });
                }
                Errand::Map(stitch) => {
                    let head = stitch.runs()[0].start % PAGE;
                    let address = self.addresses(2, (head + total(stitch.runs())).next_multiple_of(PAGE)).start + head;
                    self.views.insert(address, stitch.runs().to_vec());
                    domain.blocks().finish_stitch(stitch, Some(address));
                    return address;
                }
                Errand::Evict => {
                    let cuts = domain.blocks().evictions(want.effort, false).unwrap();
                    self.cut(domain, cuts);
                    want.may_evict = false;
                }
                Errand::Shed(_) => unreachable!("it has no chunks"),
            }
        }
    }

    /// The heap's addresses under a block.
    fn under(&self, block: Block) -> Vec<Range<usize>> {
        let plain = || std::iter::once(block.address..block.address + block.size).collect();
        self.views.get(&block.address).map_or_else(plain, |runs| prefix(runs, block.size).collect())
    }

    fn trim(&mut self, domain: &mut Domain) -> usize {
        domain.sweep().unwrap();
        let runs =
            Zone::ALL.into_iter().flat_map(|zone| domain.blocks().surrender(zone, usize::MAX, Effort::Utmost).unwrap());
        let mut gone: Vec<_> = runs.map(|run| run.range).collect();
        gone.sort_by_key(|range| range.start);
        let cuts = domain.blocks().cuts(&gone);
        self.cut(domain, cuts);
        total(&gone)
    }
}

fn open(max_views: u32) -> (Domain, Fake, Arc<Source>) {
    let values = crate::PoolParams::new(crate::PoolKind::Stream).max_views(max_views).values;
    let source = Arc::new(Source::new(ProviderParams::new(ProviderKind::Sim).build().unwrap(), &values, None).unwrap());
    let starts = Arc::new(Starts::new().unwrap());
    let domain = Domain::new(source.clone(), starts.clone(), Arc::default(), &values, Some(PAGE)).unwrap();
    (domain, Fake { starts, next: [1 << 40, 2 << 40, 3 << 40], views: BTreeMap::new(), errands: 0 }, source)
}

fn on(stream: usize) -> Caller<'static> {
    Caller { stream: Stream::from_raw((0x1000 * (stream + 1)) as *mut _), client: None, scope: None }
}

#[test]
fn random_calls_on_several_streams_keep_it_valid_and_its_blocks_apart() {
    let ((mut domain, mut fake, source), mut rng, mut live) = (open(8), fastrand::Rng::with_seed(1), Vec::new());
    let sim = Sim::of(&*source.provider).unwrap();
    for step in 0..6000 {
        let (caller, bits) = (on(rng.usize(..5)), rng.u32(8..26));
        if rng.usize(..120) > live.len() {
            live.push(fake.alloc(&mut domain, rng.bool().then_some(caller), rng.usize(1..1 << bits)));
            sim.launch(caller.stream, std::ptr::NonNull::dangling(), 0);
        } else {
            let address = live.swap_remove(rng.usize(..live.len()));
            assert!(domain.free_on(address, caller).unwrap() || domain.blocks().free(address).is_some());
        }
        (step % 200 == 0).then(|| sim.finish_all());
        (step % 900 == 0).then(|| fake.trim(&mut domain));
        domain.blocks().validate();
        let mut bytes: Vec<_> = domain.blocks().all().into_iter().flat_map(|block| fake.under(block)).collect();
        bytes.sort_by_key(|range| range.start);
        assert!(bytes.windows(2).all(|pair| pair[0].end <= pair[1].start) && domain.blocks.views().len() <= 8);
    }
    assert!(domain.blocks.views().counts().0 > 20 && domain.exchange.waits() > 100);
    live.into_iter().for_each(|address| domain.blocks().free(address).unwrap());
    sim.finish_all();
    fake.trim(&mut domain);
    assert_eq!(
        (domain.blocks.parts().territory.bytes(), domain.blocks.views().len(), domain.blocks.parts().fronts.len()),
        (0, 0, 2)
    );
}

#[test]
fn a_view_starts_and_ends_inside_pages_if_that_spares_a_growth() {
    let (mut domain, mut fake, _) = open(8);
    let blocks = [3, 5, 2, 5, 3].map(|mib| fake.alloc(&mut domain, None, mib * MIB));
    [1, 3].into_iter().for_each(|index| domain.blocks().free(blocks[index]).unwrap());
    let (owned, address) = (domain.blocks.parts().territory.bytes(), fake.alloc(&mut domain, None, 10 * MIB));
    assert_eq!((domain.blocks.parts().territory.bytes(), address % PAGE), (owned, MIB));
    let expected = [1, 3].map(|index| blocks[index]..blocks[index] + 5 * MIB);
    assert_eq!(fake.under(Block::new(address, 10 * MIB)), expected);
}

#[test]
fn a_view_that_ends_in_its_first_page_has_no_byte_twice() {
    let (mut domain, mut fake, _) = open(8);
    // Small pages would take the block between the holes, so it is put in the large zone.
    let low = fake.alloc(&mut domain, None, 4 * MIB + 512 * KIB);
    let want = Want { zone: Zone::Large, ..Want::new(Request { size: 512 * KIB, align: UNIT, may_overflow: false }) };
    assert!(domain.place(None, want, &mut Vec::new(), &fake).unwrap().is_ok());
    let high = fake.alloc(&mut domain, None, 5 * MIB);
    [low, high].into_iter().for_each(|address| domain.blocks().free(address).unwrap());
    let address = fake.alloc(&mut domain, None, 9 * MIB + 512 * KIB);
    assert_eq!(fake.views[&address], [high..high + 5 * MIB, low..high]);
    domain.blocks().validate();
}

#[test]
fn a_stitch_that_fails_loses_nothing() {
    let (mut domain, mut fake, _) = open(8);
    let blocks = [(); 4].map(|()| fake.alloc(&mut domain, None, 4 * MIB));
    [0, 2].into_iter().for_each(|index| domain.blocks().free(blocks[index]).unwrap());
    let want = Want::new(Request { size: 8 * MIB, align: UNIT, may_overflow: false });
    let Ok(Err(Errand::Map(stitch))) = domain.place(None, want, &mut Vec::new(), &fake) else { panic!("no stitch") };
    assert_eq!(domain.blocks().clean_bytes(Zone::Large), 0);
    domain.blocks().finish_stitch(stitch, None);
    assert_eq!(fake.trim(&mut domain), 8 * MIB);
}

#[test]
fn a_cache_of_many_holes_passes_to_the_next_stream_whole() {
    let (mut domain, mut fake, _) = open(0);
    let blocks: Vec<_> = (0..2000).map(|_| fake.alloc(&mut domain, Some(on(0)), 64 << 10)).collect();
    blocks.iter().step_by(2).for_each(|&address| assert!(domain.free_on(address, on(0)).unwrap()));
    let errands = fake.errands;
    (0..1000).for_each(|_| _ = fake.alloc(&mut domain, Some(on(1)), 64 << 10));
    assert_eq!((fake.errands, domain.exchange.waits()), (errands, 1));
}
