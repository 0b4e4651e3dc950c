//! What the layer allocates for an allowed request.

use std::convert::Infallible;
use std::task::{Context, Poll, Waker};

use tower::{Layer, Service};

use super::*;

/// The allocations of a known client's request, whose handler has made room for the headers.
async fn allocations(toml: &str) -> u64 {
    // Numbers of five digits or more would be allocated too.
    let node = start(&format!(
        "[[policy]]\nname = 'api'\nlimit = '100/h'\n{toml}"
    ))
    .await;
    let mut service = node
        .layer()
        .layer(tower::service_fn(async |request: Request<Body>| {
            let mut response = http::Response::new(Body::empty());
            *response.headers_mut() = request.into_parts().0.headers;
            Ok::<_, Infallible>(response)
        }));
    let mut count = || {
        let mut request = get("/users/7")
            .header("x-api-key", "k".repeat(64))
            .body(Body::empty())
            .unwrap();
        request.headers_mut().reserve(16);
        let counted = allocation_counter::measure(|| {
            let future = std::pin::pin!(service.call(request));
            let polled = future.poll(&mut Context::from_waker(Waker::noop()));
            assert!(matches!(polled, Poll::Ready(Ok(response)) if response.status() == 200));
        });
        counted.count_total
    };
    count();
    count()
}

#[tokio::test]
async fn only_the_structured_field_is_allocated() {
    let rule = "[[rule]]\npolicy = 'api'\npath = '/users/{id}'\nkey = 'header:x-api-key'\n";
    assert_eq!(allocations("").await, 1);
    assert_eq!(allocations(rule).await, 1);
    let large = "[[policy]]\nname = 'large'\nlimit = '5000000/h'\n[[rule]]\npolicy = 'large'\n";
    assert_eq!(allocations(large).await, 2, "and a long `Remaining`");
    let second = "[[policy]]\nname = 'other'\nlimit = '50/h'\n";
    assert_eq!(allocations(second).await, 2);
    assert_eq!(
        allocations("[http]\nheaders = ['three-field']\nmax_in_flight = 9").await,
        0
    );
}
