//! Seeds, resolved again and again so that peers may come and go behind a DNS name.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::{IpAddr, SocketAddr, UdpSocket},
    time::Duration,
};

use tokio::{task::JoinSet, time::timeout};
use tracing::{info, warn};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

/// What each seed last resolved to.
#[derive(Clone)]
pub(crate) struct Seeds {
    listen: SocketAddr,
    entries: BTreeMap<String, Entry>,
}

#[derive(Clone, Default)]
struct Entry {
    /// Kept through a failure: the peers are probably still there.
    addresses: Vec<SocketAddr>,
    error: Option<String>,
}

impl Seeds {
    pub(crate) fn new(listen: SocketAddr) -> Self {
        Self {
            listen,
            entries: BTreeMap::new(),
        }
    }

    /// Looks all `seeds` up at once, and forgets any others.
    pub(crate) async fn refresh(&mut self, seeds: &[String]) {
        self.entries.retain(|seed, _| seeds.contains(seed));
        let mut lookups = JoinSet::new();
        for seed in seeds.iter().cloned() {
            lookups.spawn(async move { (lookup(&seed).await, seed) });
        }
        for (answer, seed) in lookups.join_all().await {
            self.record(seed, answer);
        }
    }

    fn record(&mut self, seed: String, answer: io::Result<Vec<SocketAddr>>) {
        let answer = answer.and_then(|mut addresses| {
            // A node that listens on loopback, as it does by default, reaches no other host.
            addresses.retain(|seed| seed.ip().is_loopback() || !self.listen.ip().is_loopback());
            reachable_from(self.listen, addresses)
        });
        let entry = self.entries.entry(seed.clone()).or_default();
        match answer {
            Ok(addresses) => {
                if entry.error.take().is_some() {
                    info!(seed, "a seed can be used again");
                }
                entry.addresses = addresses;
            }
            Err(error) => {
                if entry.error.replace(error.to_string()).is_none() {
                    warn!(seed, %error, "cannot use a seed; trying again in the background");
                }
            }
        }
    }

    pub(super) fn addresses(&self) -> BTreeSet<SocketAddr> {
        let entries = self.entries.values();
        entries.flat_map(|entry| entry.addresses.clone()).collect()
    }

    /// Seeds that have never resolved. Each stands for a member.
    pub(super) fn unresolved(&self) -> usize {
        let entries = self.entries.values();
        entries.filter(|entry| entry.addresses.is_empty()).count()
    }

    pub(super) fn failures(&self) -> impl Iterator<Item = (&str, &str)> {
        let entries = self.entries.iter();
        entries.filter_map(|(seed, entry)| Some((seed.as_str(), entry.error.as_deref()?)))
    }

    /// The local address from which the seeds are reached, preferring one that others can use.
    pub(crate) fn source_ip(&self) -> Option<IpAddr> {
        let sources = self.addresses().into_iter().filter_map(|seed| {
            // Connecting a UDP socket only consults the routing table.
            let socket = UdpSocket::bind((self.listen.ip(), 0)).ok()?;
            socket.connect(seed).ok()?;
            Some(socket.local_addr().ok()?.ip().to_canonical())
        });
        sources.min_by_key(IpAddr::is_loopback)
    }
}

pub(crate) async fn lookup(host: &str) -> io::Result<Vec<SocketAddr>> {
    Ok(timeout(LOOKUP_TIMEOUT, tokio::net::lookup_host(host))
        .await??
        .collect())
}

/// Keeps one address family, so that a host with both is not counted as two members.
pub(crate) fn reachable_from(
    listen: SocketAddr,
    mut addresses: Vec<SocketAddr>,
) -> io::Result<Vec<SocketAddr>> {
    let same_family = |address: &SocketAddr| address.is_ipv4() == listen.is_ipv4();
    let dual_stack = listen.is_ipv6() && listen.ip().is_unspecified();
    if !dual_stack || addresses.iter().any(same_family) {
        addresses.retain(same_family);
    }
    if addresses.is_empty() {
        let message =
            format!("it has no address that can be reached from `listen`, which is {listen}");
        return Err(io::Error::other(message));
    }
    Ok(addresses)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn addresses(list: &[&str]) -> Vec<SocketAddr> {
        list.iter().map(|text| text.parse().unwrap()).collect()
    }

    #[test]
    fn a_failed_lookup_keeps_the_last_answer_and_a_new_answer_replaces_it() {
        let mut seeds = Seeds::new("127.0.0.1:1".parse().unwrap());
        let fail = || Err(io::Error::other("no such host"));
        seeds.record("peers:1".into(), fail());
        assert_eq!(seeds.unresolved(), 1);

        let first = addresses(&["127.0.0.2:1", "127.0.0.3:1"]);
        seeds.record("peers:1".into(), Ok(first.clone()));
        seeds.record("peers:1".into(), fail());
        assert_eq!(Vec::from_iter(seeds.addresses()), first);
        assert_eq!(
            Vec::from_iter(seeds.failures()),
            [("peers:1", "no such host")]
        );

        let second = addresses(&["127.0.0.4:1"]);
        seeds.record("peers:1".into(), Ok(second.clone()));
        assert_eq!(Vec::from_iter(seeds.addresses()), second);
        assert_eq!(seeds.failures().count() + seeds.unresolved(), 0);
    }

    #[test]
    fn a_seed_on_another_host_is_reported_when_the_node_listens_on_loopback() {
        let mut seeds = Seeds::new("127.0.0.1:1".parse().unwrap());
        seeds.record("far:1".into(), Ok(addresses(&["192.0.2.1:1"])));
        assert!(seeds.failures().any(|(_, why)| why.contains("`listen`")));
        assert_eq!(seeds.unresolved(), 1);
    }

    #[test]
    fn a_host_with_both_address_families_is_one_seed() {
        for listen in addresses(&["127.0.0.1:1", "[::]:1"]) {
            let both = addresses(&["[::1]:2", "127.0.0.1:2"]);
            assert_eq!(reachable_from(listen, both).unwrap().len(), 1);
        }
    }
}
