//! Whom to ask: a key's other holders, and what each is thought to have.

use std::time::Duration;

use super::Context;
use super::borrow::{PROMPT_RESENDS, Pending};
use super::outlook::Outlook;
use crate::amount::{Amount, Part};
use crate::ids::{Name, NodeId};
use crate::time::Instant;
use crate::wire::{Ask, Grant, Need};

/// A holder that runs out is left alone for a time that doubles, in this many steps, up to the
/// drift window.
const MOST_DOUBLINGS: u32 = 7;
/// For how many drift windows at most a holder's word is relied on.
const LONGEST_BELIEF: u32 = 8;

/// What a holder last said that it could spare.
#[derive(Clone, Copy)]
struct Told {
    tokens: f64,
    rate: Part,
    at: Instant,
    /// Since when it has said that it spends all of its own refill.
    busy_since: Option<Instant>,
}

impl Told {
    /// It holds for a drift window. A holder that has been busy for longer is taken to stay so for
    /// as long again, unless the traffic here has shifted or a full view shows refill going spare.
    fn holds(&self, outlook: &Outlook, cx: &Context<'_>) -> bool {
        let since = self.busy_since.filter(|_| outlook.fill < 0.95);
        let busy = since.map_or(Duration::ZERO, |since| {
            self.at.since(since.max(outlook.surged))
        });
        let window = cx.drift_window();
        cx.now.since(self.at) < (window + busy).min(window * LONGEST_BELIEF)
    }
}

struct Source {
    node: NodeId,
    told: Option<Told>,
    /// How often in a row it had next to nothing.
    empty: u32,
    /// It has said that it has tokens again, and has not answered an ask since.
    restocked: bool,
    /// When it last had too little for a waiting check.
    courted: Instant,
    rest_until: Instant,
}

/// A holder that can be asked now.
#[derive(Clone, Copy)]
pub(super) struct Offer {
    pub(super) node: NodeId,
    /// The tokens that it is thought to have, beyond those already asked of it.
    pub(super) tokens: f64,
    /// The same for its refill.
    pub(super) rate: Part,
    /// What waiting checks have already asked of it.
    pub(super) urgently_asked: f64,
    pub(super) rest_until: Instant,
    pub(super) responsive: bool,
    pub(super) restocked: bool,
    pub(super) courted: Instant,
    /// It spends all of its own refill.
    pub(super) busy: bool,
    round_trip: Duration,
}

impl Offer {
    /// Whether several round trips to it fit in one to the farthest node.
    pub(super) fn is_near(&self, cx: &Context<'_>) -> bool {
        self.round_trip < cx.farthest / 8
    }
}

#[derive(Default)]
pub(super) struct Sources {
    holders: Vec<Source>,
    /// The size of each one's share.
    pub(super) share: Part,
    terms_version: Option<u64>,
}

impl Sources {
    pub(super) fn refresh(&mut self, name: &Name, cx: &Context<'_>) {
        if self.terms_version.replace(cx.terms_version) == Some(cx.terms_version) {
            return;
        }
        let (holders, share) = cx
            .terms
            .rule(name.policy)
            .map_or((Vec::new(), Part::WHOLE), |rule| rule.holders(&name.key));
        let others = holders
            .into_iter()
            .filter(|&node| node != cx.peers.own && cx.may_borrow_from(node));
        self.holders = others
            .map(|node| Source {
                node,
                told: None,
                empty: 0,
                restocked: false,
                courted: Instant::ZERO,
                rest_until: Instant::ZERO,
            })
            .collect();
        self.share = share;
    }

    /// Whether most holders had next to nothing when last asked, whatever the view says.
    pub(super) fn are_dry(&self) -> bool {
        2 * self
            .holders
            .iter()
            .filter(|source| source.empty > 0)
            .count()
            > self.holders.len()
    }

    pub(super) fn has_any(&self) -> bool {
        !self.holders.is_empty()
    }

    /// The holders within reach, nearest first, and among the equally near the fullest first.
    pub(super) fn offers(
        &self,
        asks: &[Pending],
        outlook: &Outlook,
        room: f64,
        cx: &Context<'_>,
    ) -> Vec<Offer> {
        let window = cx.drift_window();
        let refill = outlook.rate * self.share.fraction();
        let offer = |source: &Source| {
            let link = cx
                .peers
                .get(source.node)
                .filter(|link| link.is_up(cx.now, window))?;
            // A loan from further away would end about when it arrived.
            let round_trip = link.round_trip().unwrap_or_default();
            if round_trip > window * 9 / 10 {
                return None;
            }
            let told = source.told.filter(|told| told.holds(outlook, cx));
            let (mut tokens, mut rate) = match told {
                Some(told) => {
                    let gained = refill * cx.now.since(told.at).as_secs_f64();
                    ((told.tokens + gained).min(room), told.rate)
                }
                None => (room * outlook.fill, self.share),
            };
            let (mut urgently_asked, mut responsive) = (0.0, link.is_responsive(cx.now));
            for Pending { ask, resends, .. } in
                asks.iter().filter(|pending| pending.lender == source.node)
            {
                responsive &= *resends < PROMPT_RESENDS;
                rate -= ask.want.rate.min(rate);
                tokens = (tokens - ask.want.room.tokens()).max(0.0);
                if matches!(ask.need, Need::Now { .. }) {
                    urgently_asked += ask.want.room.tokens();
                }
            }
            let (node, rest_until) = (source.node, source.rest_until);
            Some(Offer {
                node,
                tokens,
                rate,
                urgently_asked,
                rest_until,
                responsive,
                restocked: source.restocked,
                courted: source.courted,
                busy: told.is_some_and(|told| told.busy_since.is_some() && !source.restocked),
                round_trip,
            })
        };
        let mut offers: Vec<Offer> = self.holders.iter().filter_map(offer).collect();
        // Every node starts at another holder, so that they do not all drain the same one.
        let order = |offer: &Offer| {
            let distance = (offer.round_trip.as_millis() as u64 / 8 + 1).ilog2();
            (
                !offer.responsive,
                distance,
                -(offer.tokens.ceil() as i64),
                offer.node.0.wrapping_mul(cx.peers.own.0 | 1),
            )
        };
        offers.sort_by_cached_key(order);
        offers
    }

    /// Learns from a grant, which answers `ask` unless it is a renewal's.
    pub(super) fn answered(
        &mut self,
        node: NodeId,
        grant: &Grant,
        ask: Option<&Ask>,
        cx: &Context<'_>,
    ) {
        let Some(source) = self.holders.iter_mut().find(|source| source.node == node) else {
            return;
        };
        let busy_since = source.told.and_then(|told| told.busy_since);
        source.told = Some(Told {
            tokens: grant.spare_tokens.amount().tokens(),
            rate: grant.spare_rate,
            at: cx.now,
            busy_since: grant.busy.then(|| busy_since.unwrap_or(cx.now)),
        });
        let Some(ask) = ask else { return };
        source.restocked = false;
        if matches!(ask.need, Need::Now { .. }) && grant.slice.room < ask.want.room {
            source.courted = cx.now;
        }
        if grant.slice.room >= ask.want.room {
            source.empty = 0;
        } else if source.rest_until <= cx.now {
            // It has given all that it had, and asking at the speed of the network adds nothing.
            let little = grant.slice.room.0 < ask.want.room.0 / 4;
            source.empty = if little {
                (source.empty + 1).min(MOST_DOUBLINGS)
            } else {
                0
            };
            source.rest_until = cx.now + cx.drift_window() / (1 << (MOST_DOUBLINGS - source.empty));
        }
    }

    pub(super) fn restocked(&mut self, node: NodeId, spare: Amount, now: Instant) {
        if let Some(source) = self.holders.iter_mut().find(|source| source.node == node) {
            source.restocked = true;
            source.rest_until = now;
            if let Some(told) = &mut source.told {
                (told.tokens, told.at) = (spare.tokens(), now);
            }
        }
    }

    /// Notes what this node has handed back.
    pub(super) fn returned(&mut self, node: NodeId, tokens: Amount, rate: Part) {
        let source = self.holders.iter_mut().find(|source| source.node == node);
        if let Some(told) = source.and_then(|source| source.told.as_mut()) {
            told.tokens += tokens.tokens();
            told.rate = (told.rate + rate).min(self.share);
        }
    }
}
