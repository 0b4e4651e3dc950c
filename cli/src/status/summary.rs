//! What the terminal and the page both say about a node.

use std::fmt;
use std::time::Duration;

use driftgate::{Member, Status};

use crate::table::{Table, printable};

pub struct Summary {
    pub name: String,
    /// `ready`, `degraded` or `not ready`.
    pub state: &'static str,
    pub facts: String,
    pub causes: Vec<String>,
    pub tables: Vec<Table>,
}

impl Summary {
    pub fn of(status: &Status) -> Self {
        let state = match (status.ready, status.degraded.is_empty()) {
            (false, _) => "not ready",
            (true, false) => "degraded",
            (true, true) => "ready",
        };
        let cluster = if status.clustered {
            format!(
                "drift window {} ms, on partition {}",
                status.drift_window_ms, status.on_partition
            )
        } else {
            "no cluster".to_owned()
        };
        let facts = format!(
            "version {}, up {}, {} of {} keys, {cluster}",
            status.version,
            humantime::format_duration(Duration::from_secs(status.uptime_seconds)),
            status.keys,
            status.max_keys,
        );
        let mut tables = vec![members(status), policies(status), most_refused(status)];
        tables.retain(|table| !table.rows.is_empty());
        Self {
            name: printable(&status.name),
            state,
            facts: printable(&facts),
            causes: status
                .degraded
                .iter()
                .map(|why| printable(&why.cause))
                .collect(),
            tables,
        }
    }
}

fn members(status: &Status) -> Table {
    let row = |member: &Member, state: &str| {
        let millis =
            |time: Option<f64>| time.map_or("-".to_owned(), |time| format!("{time:.1} ms"));
        let state = if member.is_self { "this node" } else { state };
        let policies = if member.policies_differ {
            ", policies differ"
        } else {
            ""
        };
        [
            member.name.clone(),
            member.region.clone(),
            member.address.clone().unwrap_or_else(|| "-".to_owned()),
            millis(member.round_trip_ms),
            millis(member.view_lag_ms),
            format!("{state}{policies}"),
        ]
    };
    let live = status.members.iter().map(|member| row(member, "live"));
    let silent = status.silent.iter().map(|member| row(member, "silent"));
    let headings = [
        "Name",
        "Region",
        "Address",
        "Round trip",
        "View lag",
        "State",
    ];
    Table::new(
        "Members",
        headings,
        live.chain(silent).filter(|_| status.clustered),
    )
}

fn policies(status: &Status) -> Table {
    let rows = status.policies.iter().map(|policy| {
        let shadow = if policy.shadow { ", shadow" } else { "" };
        [
            policy.name.clone(),
            format!("{} {}{shadow}", policy.limit, policy.algorithm),
            policy.holders.to_string(),
            policy.allowed.to_string(),
            policy.refused.to_string(),
            policy.bound.clone(),
        ]
    });
    let headings = [
        "Policy",
        "Limit",
        "Holders",
        "Allowed here",
        "Refused here",
        "Bound",
    ];
    Table::new("Policies", headings, rows)
}

fn most_refused(status: &Status) -> Table {
    let rows = status.most_refused.iter();
    let rows = rows.map(|key| [key.policy.clone(), key.refused.to_string(), key.key.clone()]);
    Table::new("Keys refused most", ["Policy", "Refused", "Key"], rows)
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is {}\n{}", self.name, self.state, self.facts)?;
        self.causes
            .iter()
            .try_for_each(|cause| write!(f, "\n! {cause}"))?;
        self.tables
            .iter()
            .try_for_each(|table| write!(f, "\n\n{table}"))
    }
}
