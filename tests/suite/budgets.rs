//! One limit for several pools.

use crate::support::*;
use umpool::{Budget, Client, Config, ErrorKind, Limit, PoolKind, PoolParams};

const CONFIG: &str = "budgets.gpu = '10%'\nproviders.a = { kind = 'sim', size = '10GiB' }\nproviders.b.kind = 'sim'
    pools.one = { provider = 'a', budget = 'gpu' }\npools.two = { provider = 'b', budget = 'gpu', limit = '900MiB' }";

#[test]
fn spare_memory_goes_to_whichever_needs_it() {
    for (first, second) in every_kind().flat_map(|first| every_kind().map(move |second| (first.clone(), second))) {
        let (budget, stream) = (Budget::new(Limit::Bytes(GIB)), sim_stream(1));
        let pools = [first, second].map(|params| on_sim(params.budget(budget.clone())));
        for pool in pools.iter().cycle().take(4) {
            let blocks = [0; 9].map(|_| unsafe { pool.alloc_owned(100 * MIB, 0, stream, Client::new()) }.unwrap());
            assert_eq!(pools.iter().map(|pool| pool.stats().held_bytes).sum::<usize>(), budget.held_bytes());
            assert!(budget.held_bytes() <= GIB && pools.iter().all(|pool| pool.alloc(200 * MIB, 0).is_err()));
            for block in blocks {
                sim(pool).launch(stream, block, 100 * MIB);
                unsafe { pool.free_owned(block) }.unwrap();
            }
        }
        assert!(pools.iter().all(|pool| sim(pool).violations().is_empty()));
        drop(pools);
        assert_eq!(budget.held_bytes(), 0);
    }
}

#[test]
fn a_pool_gives_up_about_what_is_needed_even_from_within_a_chunk() {
    for params in [stream_pool(), PoolParams::new(PoolKind::Jemalloc)] {
        let params = params.budget(Budget::new(Limit::Bytes(GIB)));
        let [full, needy] = [(); 2].map(|()| on_os(params.clone()));
        let blocks = [0; 500].map(|_| full.alloc(2 * MIB, 0).unwrap());
        (0..500).filter(|index| index % 8 > 0).for_each(|index| unsafe { full.free(blocks[index]) }.unwrap());
        needy.alloc(200 * MIB, 0).unwrap();
        assert!(full.stats().held_bytes > 700 * MIB, "{:?}", full.stats());
    }
}

#[test]
fn threads_never_pass_it_together() {
    let budget = Budget::new(Limit::Bytes(300 * MIB));
    let device = provider(umpool::ProviderKind::Sim);
    std::thread::scope(|scope| {
        for (params, seed) in every_kind().zip(0..) {
            let pool = params.budget(budget.clone()).build(device.clone()).unwrap();
            scope.spawn(move || {
                let (mut rng, mut blocks) = (fastrand::Rng::with_seed(seed), vec![]);
                for _ in 0..2000 {
                    blocks.extend(
                        pool.alloc(any_size(&mut rng, 26), 0)
                            .inspect_err(|error| assert_eq!(error.kind(), ErrorKind::OutOfMemory)),
                    );
                    assert!(sim(&pool).usage().used_bytes <= 300 * MIB);
                    (blocks.len() > 10).then(|| unsafe { pool.free(blocks.swap_remove(rng.usize(..10))) }.unwrap());
                }
            });
        }
    });
    assert_eq!(budget.held_bytes(), 0);
}

#[test]
fn a_config_names_it_and_each_opening_has_its_own() {
    let config = Config::parse(&Config::parse(CONFIG).unwrap().to_string()).unwrap();
    for pools in [(); 2].map(|()| config.open().unwrap()) {
        let [one, two] = ["one", "two"].map(|name| pools.get(name).unwrap());
        assert_eq!([one, two].map(|pool| pool.stats().limit_bytes), [Some(GIB), Some(900 * MIB)]);
        assert!(two.alloc(950 * MIB, 0).is_err() && two.alloc(800 * MIB, 0).is_ok());
        assert!(one.alloc(300 * MIB, 0).unwrap_err().to_string().ends_with("at the limit that they share"));
        unsafe { two.sleep(true) }.and_then(|()| one.alloc(300 * MIB, 0)).unwrap();
        assert_eq!((kind_of(two.wake()), figure(two, "budget_held_bytes")), (ErrorKind::OutOfMemory, 300 * MIB));
    }
    for (from, to, cause) in
        [("= 'gpu' }", "= 'gpo' }", "config:4: there is no budget `gpo`; did"), ("'10%'", "0", "config:1")]
    {
        assert!(Config::parse(&CONFIG.replace(from, to)).unwrap_err().to_string().starts_with(cause));
    }
}
