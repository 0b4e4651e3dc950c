//! The other limiters, each at its best.

use std::num::NonZeroU32;

use driftgate_tests::{free_address, wait_until};
use foldhash::fast::RandomState;
use governor::middleware::NoOpMiddleware;
use governor::{DefaultKeyedRateLimiter, RateLimiter};
use rateguard::Guard;
use tokio::runtime::{Builder, Runtime};

use super::cluster::policy;

/// A limit that all the contenders can express.
#[derive(Clone, Copy, PartialEq)]
pub struct Rate {
    pub count: u32,
    pub per: Period,
    pub burst: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Period {
    Second,
    Hour,
}

impl Rate {
    /// Refills faster than any caller spends, so a spend is covered before it is worth telling.
    pub const AMPLE: Self = Self::new(1_000_000_000, Period::Second, 1_000_000_000);
    /// Never runs out and refills slowly, so every spend is gossiped.
    pub const GOSSIPED: Self = Self::new(1, Period::Second, 4_000_000_000);
    /// Stays exhausted, once it is.
    pub const SCARCE: Self = Self::new(1, Period::Hour, 1);

    pub const fn new(count: u32, per: Period, burst: u32) -> Self {
        Self { count, per, burst }
    }

    /// As Driftgate's `[[policy]]` table.
    pub fn policy(self, name: &str) -> String {
        let unit = match self.per {
            Period::Second => "s",
            Period::Hour => "h",
        };
        let limit = format!("{}/{unit}", self.count);
        policy(name, &limit, &format!("burst = {}", self.burst))
    }

    fn for_governor(self) -> governor::Quota {
        let count = NonZeroU32::new(self.count).unwrap();
        let quota = match self.per {
            Period::Second => governor::Quota::per_second(count),
            Period::Hour => governor::Quota::per_hour(count),
        };
        quota.allow_burst(NonZeroU32::new(self.burst).unwrap())
    }

    fn for_rateguard(self) -> rateguard::Limit {
        let limit = match self.per {
            Period::Second => rateguard::Limit::per_second(self.count),
            Period::Hour => rateguard::Limit::per_hour(self.count),
        };
        limit.burst(self.burst.min(RATEGUARD_MAX_BURST))
    }
}

const RATEGUARD_MAX_BURST: u32 = (1 << 22) - 1;

pub fn governor(rate: Rate) -> DefaultKeyedRateLimiter<String> {
    RateLimiter::keyed(rate.for_governor())
}

pub fn governor_foldhash(
    rate: Rate,
) -> DefaultKeyedRateLimiter<String, NoOpMiddleware, RandomState> {
    RateLimiter::dashmap_with_hasher(rate.for_governor(), RandomState::default())
}

/// A rateguard cluster on loopback, with its background work on one thread of this process.
pub struct Rateguard {
    pub guards: Vec<Guard>,
    _runtime: Runtime,
}

impl Rateguard {
    /// The first node has room for `keys` keys, and the others for the default number.
    pub fn start(nodes: usize, rate: Rate, keys: usize) -> Self {
        let mut builder = Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).enable_all().build().unwrap();
        let addresses: Vec<_> = (0..nodes).map(|_| free_address().to_string()).collect();
        let start = |(nth, address): (usize, &String)| {
            let _inside = runtime.enter();
            let builder = Guard::builder()
                .bind(address)
                .seeds(&addresses)
                .default_limit(rate.for_rateguard())
                .tracked_keys(if nth == 0 { keys.max(4096) } else { 4096 });
            builder.spawn().unwrap()
        };
        let guards: Vec<_> = addresses.iter().enumerate().map(start).collect();
        wait_until("rateguard's cluster has formed", || {
            guards.iter().all(|guard| guard.cluster_size() == nodes)
        });
        Self {
            guards,
            _runtime: runtime,
        }
    }
}
