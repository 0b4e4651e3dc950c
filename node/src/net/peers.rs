//! The address book: where each member is, which session reaches it, and when to dial again.

use std::{collections::HashMap, net::SocketAddr, sync::Arc, time::Duration};

use driftgate_crdt::NodeId;
use tokio::time::Instant;

use super::{hello::Hello, session::Session};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(1);

/// An entry that nothing has been sent to for this long is dropped.
const UNUSED: Duration = Duration::from_secs(600);

/// How long a refusal is reported after the last attempt that met it.
const REFUSAL_LIFE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Peers {
    members: HashMap<NodeId, Member>,
    links: HashMap<SocketAddr, Link>,
}

struct Member {
    address: SocketAddr,
    incarnation: u64,
    session: Option<Arc<Session>>,
    used: Instant,
}

/// An address that is dialled: a seed, or one that a member advertises.
struct Link {
    /// Who last answered here.
    peer: Option<(NodeId, u64)>,
    is_self: bool,
    dialling: bool,
    retry_at: Instant,
    backoff: Duration,
    refusal: Option<(Instant, String)>,
    used: Instant,
}

/// How to get a frame to its destination.
pub(super) enum Route {
    Session(Arc<Session>),
    Dial(SocketAddr),
    Unknown,
}

impl Peers {
    pub(super) fn route_to_member(&mut self, id: NodeId) -> Route {
        let Some(member) = self.members.get_mut(&id) else {
            return Route::Unknown;
        };
        member.used = Instant::now();
        member.session.take_if(|session| !session.is_open());
        match &member.session {
            Some(session) => Route::Session(session.clone()),
            None => Route::Dial(member.address),
        }
    }

    pub(super) fn route_to_address(&mut self, address: SocketAddr) -> Route {
        let peer = self.link(address).peer;
        let session = peer.and_then(|(id, incarnation)| {
            let session = self.members.get(&id)?.session.as_ref()?;
            // After a restart the member may be elsewhere, and another node here.
            (session.peer.incarnation == incarnation && session.is_open()).then_some(session)
        });
        session.map_or(Route::Dial(address), |open| Route::Session(open.clone()))
    }

    pub(super) fn address_of(&self, id: NodeId) -> Option<SocketAddr> {
        self.members.get(&id).map(|member| member.address)
    }

    /// The address that the node at `address` advertises, as far as is known.
    pub(super) fn canonical(&self, address: SocketAddr, own: &Hello) -> SocketAddr {
        let known = self
            .links
            .get(&address)
            .and_then(|link| match link.is_self {
                true => Some(own.address),
                false => self.address_of(link.peer?.0),
            });
        known.unwrap_or(address)
    }

    /// Notes where gossip says that a member is. A live session knows better.
    pub(super) fn learn(&mut self, id: NodeId, incarnation: u64, address: SocketAddr) {
        let member = self.member(id, address);
        let connected = member.session.as_ref().is_some_and(|open| open.is_open());
        if !connected && incarnation >= member.incarnation {
            member.incarnation = incarnation;
            member.address = address;
        }
    }

    /// Whether to dial `address` now. If so, one of the three outcomes below must follow.
    pub(super) fn begin_dial(&mut self, address: SocketAddr) -> bool {
        let link = self.link(address);
        let due = !link.is_self && !link.dialling && link.retry_at <= Instant::now();
        link.dialling |= due;
        due
    }

    pub(super) fn reached_self(&mut self, address: SocketAddr) {
        self.link(address).is_self = true;
    }

    /// Says whether this is the first failure since the address last answered.
    pub(super) fn dial_failed(&mut self, address: SocketAddr, refusal: Option<String>) -> bool {
        let link = self.link(address);
        let is_first = link.backoff == FIRST_RETRY;
        link.dialling = false;
        link.retry_at = Instant::now() + link.backoff;
        link.backoff = LONGEST_RETRY.min(link.backoff * 2);
        link.refusal = refusal.map(|cause| (Instant::now(), cause));
        is_first
    }

    pub(super) fn connected(&mut self, session: &Arc<Session>, dialled: Option<SocketAddr>) {
        let peer = &session.peer;
        for address in dialled.into_iter().chain([peer.address]) {
            let link = self.link(address);
            link.peer = Some((session.id, peer.incarnation));
            link.dialling &= dialled != Some(address);
            link.backoff = FIRST_RETRY;
            link.refusal = None;
        }
        let member = self.member(session.id, peer.address);
        if member
            .session
            .as_ref()
            .is_none_or(|old| session.replaces(old))
        {
            member.address = peer.address;
            member.incarnation = peer.incarnation;
            member.session = Some(session.clone());
        }
    }

    pub(super) fn connected_members(&self) -> Vec<NodeId> {
        let sessions = self
            .members
            .values()
            .filter_map(|member| member.session.as_ref());
        sessions
            .filter(|one| one.is_open())
            .map(|one| one.id)
            .collect()
    }

    /// Whether frames for its peer are sent on `session`.
    pub(super) fn is_current(&self, session: &Arc<Session>) -> bool {
        let current = self.members.get(&session.id);
        current
            .and_then(|member| member.session.as_ref())
            .is_some_and(|current| Arc::ptr_eq(current, session))
    }

    /// The addresses that answered but could not be joined with, and why.
    pub(super) fn refusals(&self) -> Vec<(SocketAddr, String)> {
        let recent = self.links.iter().filter_map(|(address, link)| {
            let (at, cause) = link.refusal.as_ref()?;
            (at.elapsed() < REFUSAL_LIFE).then(|| (*address, cause.clone()))
        });
        let mut refusals: Vec<_> = recent.collect();
        refusals.sort();
        refusals
    }

    pub(super) fn prune(&mut self) {
        self.members.retain(|_, member| {
            member.session.take_if(|session| !session.is_open());
            member.session.is_some() || member.used.elapsed() < UNUSED
        });
        self.links.retain(|_, link| link.used.elapsed() < UNUSED);
    }

    fn member(&mut self, id: NodeId, address: SocketAddr) -> &mut Member {
        self.members.entry(id).or_insert_with(|| Member {
            address,
            incarnation: 0,
            session: None,
            used: Instant::now(),
        })
    }

    fn link(&mut self, address: SocketAddr) -> &mut Link {
        let now = Instant::now();
        let link = self.links.entry(address).or_insert(Link {
            peer: None,
            is_self: false,
            dialling: false,
            retry_at: now,
            backoff: FIRST_RETRY,
            refusal: None,
            used: now,
        });
        link.used = now;
        link
    }
}
