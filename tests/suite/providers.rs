//! The OS provider's settings, and ready pools.

use crate::support::*;
use std::sync::Arc;
use umpool::{Config, Context, ErrorKind, HugePages, NumaPolicy, Platform, Pool, ProviderKind, ProviderParams};

fn os() -> ProviderParams {
    ProviderParams::new(ProviderKind::Os)
}

/// The kernel's flags for the mapping that holds `address`.
fn flags_at(address: usize) -> String {
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let hex = |text: &str| usize::from_str_radix(text, 16).ok();
    let holds = |line: &&str| {
        line.split(' ')
            .next()
            .and_then(|range| range.split_once('-'))
            .is_some_and(|(a, b)| (hex(a)..hex(b)).contains(&Some(address)))
    };
    maps.lines().skip_while(|line| !holds(line)).find(|line| line.starts_with("VmFlags")).unwrap().into()
}

#[test]
fn huge_pages_are_asked_for_or_refused_by_name() {
    if std::path::Path::new("/sys/kernel/mm/transparent_hugepage").exists() {
        for (setting, flag) in [(HugePages::Transparent, " hg"), (HugePages::Off, " nh")] {
            let chunk = os().huge_pages(setting).build().unwrap().alloc(4 * MIB, 4096).unwrap();
            assert!(flags_at(chunk.addr().get()).contains(flag));
        }
    }
    match os().huge_pages(HugePages::Reserved).build().unwrap().alloc(2 * MIB, 4096) {
        Ok(chunk) => assert!(flags_at(chunk.addr().get()).contains(" ht")),
        Err(error) => assert!(error.to_string().contains("vm.nr_hugepages")),
    }
}

#[test]
fn numa_policies_reach_the_kernel_or_fail_by_name() {
    for (policy, mode) in [
        (NumaPolicy::Bind, libc::MPOL_BIND),
        (NumaPolicy::Preferred, libc::MPOL_PREFERRED),
        (NumaPolicy::Interleave, libc::MPOL_INTERLEAVE),
    ] {
        match os().numa(policy).numa_nodes(vec![0]).build() {
            Ok(provider) => {
                let (chunk, mut found) = (provider.alloc(MIB, 4096).unwrap(), -1);
                assert_eq!(unsafe { libc::syscall(libc::SYS_get_mempolicy, &mut found, 0, 0, chunk.as_ptr(), 2) }, 0);
                assert_eq!(found, mode);
            }
            // Containers often forbid the call.
            Err(error) => assert!(matches!(error.native_code(), Some(libc::EPERM | libc::ENOSYS)), "{error}"),
        }
        assert!(
            os().numa(policy)
                .numa_nodes(vec![1000])
                .build()
                .err()
                .unwrap()
                .to_string()
                .contains("`numa_nodes` names node 1000")
        );
    }
}

#[track_caller]
fn assert_matches_config(ready: Arc<dyn Pool>, provider: &str) {
    let configured =
        Config::parse(&format!("providers.it = {{ {provider} }}\n[pools.main]")).unwrap().open_pool("main").unwrap();
    assert_eq!((ready.kind(), ready.provider().info()), (configured.kind(), configured.provider().info()));
    let [a, b] =
        [ready, configured].map(|pool| [100, 3 * MIB].map(|size| pool.alloc(size, 0).map(|_| pool.stats()).unwrap()));
    assert_eq!(a, b);
}

#[test]
fn ready_pools_match_configured_ones() {
    let platform = Platform::new(ProviderKind::Sim).unwrap();
    let context = Context::new(&platform, &[0]).unwrap();
    assert!(Arc::ptr_eq(&platform.device_pool(0).unwrap(), &context.device_pool(0).unwrap()));
    assert_matches_config(platform.device_pool(0).unwrap(), "kind = 'sim'");
    assert_matches_config(context.host_pool().unwrap(), "kind = 'os'");
    assert_eq!([kind_of(platform.device_pool(1)), kind_of(context.managed_pool(1))], [ErrorKind::InvalidArgument; 2]);
    assert!(Context::new(&platform, &[]).is_err());
}

#[test]
#[ignore = "needs OpenCL with fine-grain SVM"]
fn ready_opencl_fine_pools_match_configured_ones() {
    let platform = Platform::new(ProviderKind::OpenCl).unwrap();
    assert_matches_config(platform.device_pool(0).unwrap(), "kind = 'opencl'");
    assert_matches_config(platform.managed_pool(0).unwrap(), "kind = 'opencl', memory = 'fine'");
    assert_matches_config(
        Context::new(&platform, &[0]).unwrap().host_pool().unwrap(),
        "kind = 'opencl', memory = 'fine'",
    );
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU"]
fn ready_gpu_pools_match_configured_ones() {
    let (_turn, platform) = (cuda::gpu(), Platform::new(ProviderKind::Cuda).unwrap());
    assert_matches_config(platform.device_pool(0).unwrap(), "kind = 'cuda'");
    assert_matches_config(platform.managed_pool(0).unwrap(), "kind = 'cuda', memory = 'managed'");
    assert_matches_config(
        Context::new(&platform, &[0]).unwrap().host_pool().unwrap(),
        "kind = 'cuda', memory = 'host'",
    );
    assert_eq!(Config::parse(Config::preset("cuda").unwrap()).unwrap().open().unwrap().iter().count(), 3);
}
