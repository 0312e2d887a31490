//! The driver's memory pools, as the program sees them. One pool of ours serves all those of a device.

use crate::driver::{self, Code, Handle, Real, SUCCESS, read, write};
use crate::homes;
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, RwLock};

const LOCATION_DEVICE: u32 = 1;
const ALLOCATION_PINNED: u32 = 1;
/// `CUmemPool_attribute`. The first three each allow one kind of reuse across streams.
const REUSE: std::ops::RangeInclusive<u32> = 1..=3;
const RESERVED: u32 = 5;
const RESERVED_HIGH: u32 = 6;
const USED: u32 = 7;
const USED_HIGH: u32 = 8;

/// `CUmemPoolProps`.
#[repr(C)]
pub struct Properties {
    kind: u32,
    handle_types: u32,
    location_kind: u32,
    device: i32,
    /// A maximum size, a usage, and whatever later drivers add.
    rest: [u64; 9],
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub struct Access {
    location_kind: u32,
    device: u32,
    flags: u32,
}

/// What we have given out in the name of one of the driver's pools.
#[derive(Default)]
pub struct Account {
    device: i32,
    /// Set once the program has asked for something that we cannot honour.
    is_left_to_driver: AtomicBool,
    has_served: AtomicBool,
    used: AtomicUsize,
    used_high: AtomicUsize,
}

/// Whether the program has ever set a current pool.
static IS_CHOSEN: AtomicBool = AtomicBool::new(false);
static ACCOUNTS: RwLock<Vec<(Handle, Arc<Account>)>> = RwLock::new(Vec::new());

impl Account {
    pub fn charge(&self, size: usize) {
        let used = self.used.fetch_add(size, Relaxed) + size;
        if used > self.used_high.load(Relaxed) {
            self.used_high.fetch_max(used, Relaxed);
            self.has_served.store(true, Relaxed);
        }
    }

    pub fn credit(&self, size: usize) {
        self.used.fetch_sub(size, Relaxed);
    }

    /// What we add to one of the driver's figures.
    fn figure(&self, attribute: u32) -> Option<usize> {
        let homes = homes::on(self.device).filter(|_| self.has_served.load(Relaxed));
        let accounts = homes.filter_map(|home| Some(home.inside()?.account()));
        match attribute {
            RESERVED => Some(accounts.map(|account| account.held_bytes).sum()),
            RESERVED_HIGH => Some(accounts.map(|account| account.peak_held_bytes).sum()),
            USED => Some(self.used.load(Relaxed)),
            USED_HIGH => Some(self.used_high.load(Relaxed)),
            _ => None,
        }
    }
}

fn known(accounts: &[(Handle, Arc<Account>)], pool: Handle) -> Option<Arc<Account>> {
    accounts.iter().find(|known| known.0 == pool).map(|known| known.1.clone())
}

fn add(pool: Handle, device: i32) -> Option<Arc<Account>> {
    let mut accounts = write(&ACCOUNTS);
    if known(&accounts, pool).is_none() {
        accounts.push((pool, Arc::new(Account { device, ..Account::default() })));
    }
    known(&accounts, pool)
}

/// The account of a plain pool that we saw being made, or of the default pool of one of these devices.
fn find(pool: Handle, mut devices: impl Iterator<Item = i32>) -> Option<Arc<Account>> {
    let found = known(&read(&ACCOUNTS), pool);
    found.or_else(|| add(pool, devices.find(|&device| driver::default_pool(device) == Ok(pool))?))
}

/// For before a call that may change a device's current pool.
pub fn expect_a_choice() {
    IS_CHOSEN.store(true, Relaxed);
}

/// The account to charge, if we serve this pool's requests on this device. No `pool` means its current one.
#[inline]
pub fn serving(pool: Option<Handle>, device: i32, default_pool: Handle) -> Option<Arc<Account>> {
    let current = || if IS_CHOSEN.load(Relaxed) { driver::current_pool(device).ok() } else { Some(default_pool) };
    let pool = pool.or_else(current)?;
    find(pool, [device].into_iter())
        .filter(|account| account.device == device && !account.is_left_to_driver.load(Relaxed))
}

/// Makes the driver's call and then, for a pool of ours, the rest.
fn after(real: impl Real, pool: Handle, rest: impl FnOnce(&Account)) -> Code {
    let code = real();
    (code == SUCCESS).then(|| find(pool, driver::devices())).flatten().inspect(|account| rest(account));
    code
}

pub fn created(pool: Handle, properties: &Properties) {
    let &Properties { kind, handle_types, location_kind, device, rest } = properties;
    if (kind, handle_types, location_kind, rest) == (ALLOCATION_PINNED, 0, LOCATION_DEVICE, [0; 9]) {
        add(pool, device);
    }
}

pub fn destroy(real: impl Real, pool: Handle) -> Code {
    // The lock keeps another thread from getting the handle again meanwhile.
    let mut accounts = write(&ACCOUNTS);
    let code = real();
    let gone = known(&accounts, pool).filter(|_| code == SUCCESS);
    accounts.retain(|known| known.0 != pool || code != SUCCESS);
    drop(accounts);
    gone.inspect(|account| release(account, 0));
    code
}

fn release(account: &Account, keep: usize) {
    // What the driver does not take back stays cached.
    homes::on(account.device).for_each(|home| _ = home.inside().map(|inside| inside.release(keep)));
}

pub fn trim(real: impl Real, pool: Handle, keep: usize) -> Code {
    after(real, pool, |account| release(account, keep))
}

/// # Safety
/// `value` has the attribute's type.
pub unsafe fn get(real: impl Real, pool: Handle, attribute: u32, value: *mut c_void) -> Code {
    after(real, pool, |account| {
        // SAFETY: the driver has just written this figure.
        _ = account.figure(attribute).map(|ours| unsafe { *value.cast::<u64>() += ours as u64 })
    })
}

/// # Safety
/// `value` has the attribute's type.
pub unsafe fn set(real: impl Real, pool: Handle, attribute: u32, value: *const c_void) -> Code {
    after(real, pool, |account| match attribute {
        RESERVED_HIGH => homes::on(account.device).for_each(|home| home.ordered.reset_peaks()),
        USED_HIGH => account.used_high.store(account.used.load(Relaxed), Relaxed),
        // SAFETY: the driver has just read this flag.
        _ if REUSE.contains(&attribute) && unsafe { *value.cast::<i32>() } == 0 => {
            account.is_left_to_driver.store(true, Relaxed)
        }
        _ => {}
    })
}

/// # Safety
/// `list` has `count` entries.
pub unsafe fn set_access(real: impl Real, pool: Handle, list: *const Access, count: usize) -> Code {
    after(real, pool, |account| {
        // SAFETY: the caller's promise.
        let entries = (0..count).map(|index| unsafe { &*list.add(index) });
        for entry in entries.filter(|entry| entry.flags != 0) {
            if entry.location_kind != LOCATION_DEVICE || homes::allow_peer(account.device, entry.device).is_err() {
                account.is_left_to_driver.store(true, Relaxed);
            }
        }
    })
}
