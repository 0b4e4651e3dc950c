//! What the daemon's listeners share.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Once};

use arc_swap::{ArcSwap, Guard};
use driftgate::http::Gate;
use driftgate::{Config, Limiter, Node, PolicySpec, Status};
use foldhash::HashMap;

use super::metrics::Metrics;
use super::reservations::Reservations;
use crate::envoy::Domains;
use crate::setup::Setup;
use crate::token::Tokens;

pub struct Daemon {
    pub node: Node,
    pub(super) gate: Gate,
    pub(super) reservations: Reservations,
    pub(super) metrics: Metrics,
    in_force: ArcSwap<InForce>,
    draining: AtomicBool,
}

/// One version of the configuration, arranged for requests to look things up in.
pub struct InForce {
    pub config: Arc<Config>,
    pub domains: Domains,
    pub tokens: Tokens,
    /// For what is logged at the first forward-auth request.
    pub(super) first_forward_auth: Once,
    policies: HashMap<String, Policy>,
}

pub struct Policy {
    pub spec: Arc<PolicySpec>,
    pub limiter: Limiter,
    pub plans: HashMap<String, Limiter>,
}

impl Daemon {
    pub(super) fn new(node: Node, setup: Setup) -> anyhow::Result<Self> {
        let in_force = InForce::new(&node, setup.domains, setup.tokens)?;
        Ok(Self {
            gate: node.gate(),
            reservations: Reservations::default(),
            metrics: Metrics::new(),
            in_force: ArcSwap::from_pointee(in_force),
            draining: AtomicBool::new(false),
            node,
        })
    }

    pub fn in_force(&self) -> Guard<Arc<InForce>> {
        self.in_force.load()
    }

    pub(super) fn apply(&self, setup: Setup) -> anyhow::Result<()> {
        self.node.reload(setup.config)?;
        let in_force = InForce::new(&self.node, setup.domains, setup.tokens)?;
        self.in_force.store(Arc::new(in_force));
        Ok(())
    }

    pub(super) fn start_draining(&self) {
        self.draining.store(true, Relaxed);
    }

    pub(super) fn is_draining(&self) -> bool {
        self.draining.load(Relaxed)
    }

    pub(super) fn status(&self, for_operator: bool) -> Status {
        let mut status = if for_operator {
            self.node.status_with_keys()
        } else {
            self.node.status()
        };
        status.ready &= !self.is_draining();
        status
    }
}

impl InForce {
    fn new(node: &Node, domains: Domains, tokens: Tokens) -> anyhow::Result<Self> {
        let config = node.config();
        let mut policies = HashMap::default();
        for spec in &config.policies {
            let limiter = node.limiter(&spec.name)?;
            let mut plans = HashMap::default();
            for plan in spec.plans.keys() {
                plans.insert(plan.clone(), limiter.plan(plan)?);
            }
            let policy = Policy {
                spec: limiter.spec(),
                limiter,
                plans,
            };
            policies.insert(spec.name.clone(), policy);
        }
        Ok(Self {
            config,
            domains,
            tokens,
            first_forward_auth: Once::new(),
            policies,
        })
    }

    pub fn policy(&self, name: &str) -> Option<&Policy> {
        self.policies.get(name)
    }
}
