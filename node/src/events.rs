//! The engine's news, as log lines.

use driftgate_crdt::Event;
use tracing::{error, info, warn};

pub(crate) fn log(event: Event) {
    match event {
        Event::MemberJoined { name } => info!(member = name, "a member joined"),
        Event::MemberLeft { name } => info!(member = name, "a member left"),
        Event::MemberSilent { name } => warn!(member = name, "a member has gone silent"),
        Event::MemberBack { name } => info!(member = name, "a silent member is back"),
        Event::SharesDealt { members } => info!(members, "the shares are dealt"),
        Event::NameClash => error!(
            "another node runs under this node's name, so this one has given up its share; \
             give each its own `name`"
        ),
    }
}
