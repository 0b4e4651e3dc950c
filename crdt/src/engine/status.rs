//! What a node can say of itself and its cluster.

use std::fmt;
use std::time::Duration;

use super::Engine;
use super::membership::Phase;
use crate::loans::LoanTotals;
use crate::members::Catalog;
use crate::table::TableStats;
use crate::time::Instant;

/// Something that is worth a line in the log.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields say no more than their variants")]
pub enum Event {
    /// A node took a seat, for the first time or after a restart.
    MemberJoined { name: String },
    /// A member left or was forgotten.
    MemberLeft { name: String },
    /// A member has not been heard for `failover_after`.
    MemberSilent { name: String },
    /// A silent member is heard again.
    MemberBack { name: String },
    /// All voters agree, and this node now uses its whole share.
    SharesDealt { members: usize },
    /// Another node runs under this one's name, and this one has given up its share.
    NameClash,
}

/// A reason why a node may be admitting less than it should, or seeing less than it should.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields say no more than their variants")]
pub enum Degraded {
    /// It has no share yet.
    Joining,
    /// It has not met all the members that it expects, and leaves their shares unused.
    MissingMembers { count: usize },
    /// Gossip from these members has stalled.
    Stalled { members: Vec<String> },
    /// It hears fewer than half of the members.
    Minority,
    /// The members have not agreed on the shares, so none can grow.
    Unagreed { since: Duration },
    /// These members run other policies.
    PoliciesDiffer { members: Vec<String> },
    /// The table has `max_keys` keys.
    TableFull,
}

impl Degraded {
    /// A stable name for the cause, fit for a metric's label.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Joining => "joining",
            Self::MissingMembers { .. } => "missing_members",
            Self::Stalled { .. } => "gossip_stalled",
            Self::Minority => "minority",
            Self::Unagreed { .. } => "unagreed",
            Self::PoliciesDiffer { .. } => "policies_differ",
            Self::TableFull => "table_full",
        }
    }
}

impl fmt::Display for Degraded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Joining => write!(f, "this node has no share yet, and borrows what it admits"),
            Self::MissingMembers { count } => write!(
                f,
                "{count} expected member(s) have not been reached, and their shares are unused"
            ),
            Self::Stalled { members } => {
                write!(f, "gossip from {} has stalled", members.join(", "))
            }
            Self::Minority => write!(
                f,
                "this node hears fewer than half of the members, and serves only its own share"
            ),
            Self::Unagreed { since } => write!(
                f,
                "the members have not agreed on the shares for {}s, so none can grow; forget any member that is gone for good",
                since.as_secs()
            ),
            Self::PoliciesDiffer { members } => write!(
                f,
                "the policies of {} differ from this node's",
                members.join(", ")
            ),
            Self::TableFull => write!(
                f,
                "the key table is full, and drops the keys that have used the least; raise `max_keys`"
            ),
        }
    }
}

/// One member, as this node sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemberStatus {
    /// Its name.
    pub name: String,
    /// Its region.
    pub region: String,
    /// It is this node.
    pub is_self: bool,
    /// It is being heard.
    pub live: bool,
    /// It has not been heard for `failover_after`.
    pub silent: bool,
    /// How long ago it was last heard.
    pub silence: Duration,
    /// How long ago this node last knew that it had all of the member's deltas.
    pub view_lag: Duration,
    /// The round trip to it, once measured.
    pub round_trip: Option<Duration>,
    /// Its policies are not the same as this node's.
    pub policies_differ: bool,
}

/// A node's state.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Status {
    /// Whether it has joined, or given up waiting.
    pub ready: bool,
    /// Every member that has not left or been forgotten, this node included, by name.
    pub members: Vec<MemberStatus>,
    /// How many members the limits are dealt to.
    pub seats: usize,
    /// What is wrong, if anything.
    pub degraded: Vec<Degraded>,
    /// The key table.
    pub table: TableStats,
    /// Checks that are waiting.
    pub waiters: usize,
    /// Live loans that it has borrowed.
    pub loans_borrowed: usize,
    /// Live loans that it has lent.
    pub loans_lent: usize,
    /// Its loans since it started.
    pub loan_totals: LoanTotals,
    /// The member that passes on this node's gossip, which may be itself. A small cluster has none.
    pub relay: Option<String>,
    /// The bytes of gossip and loans that it has sent to other regions since it started.
    pub cross_region_bytes: u64,
}

impl Engine {
    /// The node's state. The work follows the members, shards and loans, not the keys.
    pub fn status(&self, now: Instant) -> Status {
        let members = self.member_statuses(now);
        let table = self.table.stats();
        let loans = self.desks.iter().map(|desk| desk.loans());
        let (loans_borrowed, loans_lent) =
            loans.fold((0, 0), |sum, loans| (sum.0 + loans.0, sum.1 + loans.1));
        let seats = self
            .membership
            .agreement
            .proposed()
            .map_or(1, |roster| roster.seats.len());
        let relay = (self.peers.relay()).and_then(|node| self.membership.census.member(node));
        Status {
            ready: self.is_ready(),
            degraded: self.degraded(now, &members, &table),
            members,
            seats: seats + self.membership.unseen,
            table,
            waiters: self.waiters.len(),
            loans_borrowed,
            loans_lent,
            loan_totals: self.loan_totals,
            relay: relay.map(|member| member.record.name.to_string()),
            cross_region_bytes: self.cross_region_bytes,
        }
    }

    fn member_statuses(&self, now: Instant) -> Vec<MemberStatus> {
        let membership = &self.membership;
        let catalog = Catalog::of(self.sharing.policies()).digest();
        let mut members = vec![MemberStatus {
            name: membership.name.to_string(),
            region: membership.region.to_string(),
            is_self: true,
            live: true,
            silent: false,
            silence: Duration::ZERO,
            view_lag: Duration::ZERO,
            round_trip: None,
            policies_differ: false,
        }];
        for (node, member) in membership
            .census
            .members()
            .filter(|&(node, _)| node != self.peers.own)
        {
            let link = self
                .peers
                .get(node)
                .filter(|link| link.incarnation == Some(member.record.incarnation));
            let silence = now.since(link.map_or(member.heard, |link| link.heard));
            members.push(MemberStatus {
                name: member.record.name.to_string(),
                region: member.record.region.to_string(),
                is_self: false,
                live: link.is_some_and(|link| link.is_up(now, self.settings.drift_window)),
                silent: member.silent,
                silence,
                view_lag: link.map_or(silence, |link| {
                    link.lag(now).min(now.since(membership.started))
                }),
                round_trip: link.and_then(|link| link.round_trip()),
                policies_differ: member.record.catalog != catalog,
            });
        }
        members.sort_by(|a, b| a.name.cmp(&b.name));
        members
    }

    fn degraded(
        &self,
        now: Instant,
        members: &[MemberStatus],
        table: &TableStats,
    ) -> Vec<Degraded> {
        let (membership, window) = (&self.membership, self.settings.drift_window);
        let names = |test: &dyn Fn(&MemberStatus) -> bool| {
            let names: Vec<String> = members
                .iter()
                .filter(|member| test(member))
                .map(|member| member.name.clone())
                .collect();
            (!names.is_empty()).then_some(names)
        };
        let since = now.since(membership.proposed_at);
        let seated = membership.phase == Phase::Seated;
        let causes = [
            (self.clustered && matches!(membership.phase, Phase::Joining(_)))
                .then_some(Degraded::Joining),
            (seated && membership.unseen > 0).then_some(Degraded::MissingMembers {
                count: membership.unseen,
            }),
            names(&|member| member.view_lag >= window * 3)
                .map(|members| Degraded::Stalled { members }),
            membership.minority.then_some(Degraded::Minority),
            (seated && !membership.agreement.is_agreed() && since > window * 5)
                .then_some(Degraded::Unagreed { since }),
            names(&|member| member.policies_differ && member.live)
                .map(|members| Degraded::PoliciesDiffer { members }),
            (table.keys >= table.max_keys).then_some(Degraded::TableFull),
        ];
        causes.into_iter().flatten().collect()
    }
}
