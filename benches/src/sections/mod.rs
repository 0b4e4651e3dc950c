//! The parts of the benchmark, in the order in which they run.

mod calls;
mod control;
mod fleet;
mod layer;
mod memory;
mod path;
mod pauses;
mod serve;
mod tools;

use crate::Options;
use crate::support::child::Role;
use crate::support::cluster;

#[derive(Clone, Copy)]
pub struct Section {
    pub name: &'static str,
    pub title: &'static str,
    pub run: fn(&Options),
}

const fn section(name: &'static str, title: &'static str, run: fn(&Options)) -> Section {
    Section { name, title, run }
}

pub const SECTIONS: [Section; 9] = [
    section("path", "The request path", path::run),
    section("pauses", "Pauses and allocations", pauses::run),
    section("calls", "Algorithms and other calls", calls::run),
    section("memory", "Memory and joining", memory::run),
    section("layer", "The tower layer", layer::run),
    section("serve", "The daemon", serve::run),
    section("fleet", "Real clusters", fleet::run),
    section("control", "Starting, reloading and status", control::run),
    section("tools", "The simulator and the trace tools", tools::run),
];

pub const ROLES: [Role; 5] = [
    cluster::MEMBER,
    fleet::PLAYER,
    memory::HOLDER,
    memory::WEIGHER,
    serve::EMPTY_HANDLERS,
];
