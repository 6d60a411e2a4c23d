//! Three lines: a pattern, a path, and what a client wrote in a forwarding header.
#![no_main]

use std::convert::Infallible;
use std::net::SocketAddr;
use std::task::{Context, Poll, Waker};

use atomic_limiter::http::{Key, RateLimitLayer, Rule};
use atomic_limiter::{ManualClock, Rate, TokenBucket};
use http::{Request, Response};
use tower::{Layer, Service, service_fn};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let [pattern, path, forged] = text.splitn(3, '\n').collect::<Vec<_>>()[..] else { return };
    for (header, real) in [("x-forwarded-for", "192.0.2.1"), ("forwarded", "for=192.0.2.1")] {
        let rule = |path| Rule::new(path, TokenBucket::new(Rate::per_hour(1))).key(Key::ip());
        let builder =
            RateLimitLayer::builder().clock(ManualClock::new()).trusted_proxy("10.0.0.0/8");
        let Ok(layer) =
            builder.forwarded_header(header).rule(rule(pattern)).rule(rule("/**")).build()
        else {
            return;
        };
        let mut service =
            layer.layer(service_fn(|_| std::future::ready(Ok::<_, Infallible>(Response::new(())))));
        let mut status = |value: String| {
            let peer = SocketAddr::from(([10, 0, 0, 1], 1));
            let request = Request::get(path).header(header, value).extension(peer).body(()).ok()?;
            match std::pin::pin!(service.call(request))
                .poll(&mut Context::from_waker(Waker::noop()))
            {
                Poll::Ready(Ok(response)) => {
                    Some(response.status()).filter(|status| *status != 414)
                }
                _ => unreachable!("no rule waits"),
            }
        };
        // Nothing to the left of the proxy's entry buys a second request.
        if let Some((first, second)) = status(real.into()).zip(status(format!("{forged}, {real}")))
        {
            assert!(first == 200 && second == 429);
        }
        status(forged.into());
    }
});
