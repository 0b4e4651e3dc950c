//! The cluster's transport.
#![allow(dead_code)]

mod congestion;
mod credentials;
mod tls;

pub(crate) use tls::Tls;
