//! The gRPC port: Envoy's rate limit service and the standard health service.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_service_server::{
    RateLimitServiceServer, SERVICE_NAME,
};
use futures_util::FutureExt;
use hyper::body::Incoming;
use hyper::{Request, Response};
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::Service as _;
use tonic_health::ServingStatus;
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::{HealthReporter, HealthService};

use super::Daemon;
use super::connection::RECEIVE_TIMEOUT;
use super::routes::MAX_BODY_BYTES;
use crate::envoy::service::Service;

#[derive(Clone)]
pub struct Services {
    rate_limit: RateLimitServiceServer<Service>,
    health: HealthServer<HealthService>,
    daemon: Arc<Daemon>,
}

impl Services {
    pub fn new(daemon: &Arc<Daemon>, health: &Health) -> Self {
        let rate_limit = RateLimitServiceServer::new(Service(Arc::clone(daemon)));
        let health = HealthServer::new(HealthService::from_health_reporter(health.0.clone()));
        Self {
            rate_limit: rate_limit.max_decoding_message_size(MAX_BODY_BYTES),
            health: health.max_decoding_message_size(1 << 10),
            daemon: Arc::clone(daemon),
        }
    }

    pub fn answer(
        &self,
        request: Request<Incoming>,
    ) -> impl Future<Output = Result<Response<Body>, Infallible>> + use<> {
        // Generated services are always ready, and answer any other path with UNIMPLEMENTED.
        let call = if request.uri().path().starts_with("/grpc.health.") {
            self.health.clone().call(request)
        } else {
            self.rate_limit.clone().call(request)
        };
        let envoy = &self.daemon.in_force().config.envoy;
        let max_wait = envoy.as_ref().and_then(|envoy| envoy.max_wait);
        let timeout = RECEIVE_TIMEOUT + max_wait.map_or(Duration::ZERO, |wait| wait.0);
        tokio::time::timeout(timeout, call).map(|answer| {
            answer.unwrap_or_else(|_| {
                Ok(Status::deadline_exceeded("the request arrived too slowly").into_http())
            })
        })
    }
}

/// Says what `/readyz` says.
pub struct Health(HealthReporter);

impl Health {
    pub async fn new(daemon: &Daemon) -> Self {
        let health = Self(HealthReporter::new());
        health.report(daemon.node.is_ready()).await;
        health
    }

    /// Never ends.
    pub async fn follow(&self, daemon: &Daemon) {
        daemon.node.ready().await;
        self.report(true).await;
        std::future::pending().await
    }

    pub async fn report(&self, ready: bool) {
        let status = if ready {
            ServingStatus::Serving
        } else {
            ServingStatus::NotServing
        };
        // The last is the name that checks written for envoyproxy/ratelimit ask about.
        for service in ["", SERVICE_NAME, "ratelimit"] {
            self.0.set_service_status(service, status).await;
        }
    }
}
