//! Every policy through every in-process interface, settlement, and the adapters.

use std::collections::VecDeque;
use std::hint::black_box;
use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use atomic_limiter::adapter::{ThrottleLayer, ThrottledIo, ThrottledSink, ThrottledStream};
use atomic_limiter::*;
use futures::{SinkExt, StreamExt, future::BoxFuture, sink::drain, stream::repeat};
use governor::RateLimiter;
use governor::prelude::{SinkRateLimitExt, StreamRateLimitExt};
use tower::{Layer, Service};

use benches::harness::poll_once;
use benches::harness::{Contender, Report, time_per_thread, time_shared};
use benches::peers::{EXHAUSTED_RATE, SLOW_BUCKET, UNREACHED_RATE, to_quota};

/// Runs `call` on one thread. A pacer refuses a call that reads the same time as the last, so
/// outcomes are not checked.
fn time_calls<'a, T>(name: &'static str, call: impl Fn() -> T + Sync + Copy + 'a) -> Contender<'a> {
    time_shared(name, 1, true, move || (black_box(&call()), true).1)
}

/// As `time_calls`, for one poll of a future that borrows an adapter.
macro_rules! time_polls {
    ($name:literal, $runtime:ident, $adapter:ident = $create:expr, $future:expr) => {
        time_per_thread($name, 1, true, move |_| {
            let (mut $adapter, entered) = ($create, $runtime.enter());
            move || (black_box(&poll_once($future)), &entered, true).2
        })
    };
}

fn add_policy_rows<P: Policy>(report: &mut Report, name: &str, policy: P) {
    let (limiter, other, keyed) =
        (&Limiter::new(policy), &Limiter::new(policy), &KeyedLimiter::new(policy));
    let (governor, keyed_governor) = (
        &RateLimiter::direct(to_quota(UNREACHED_RATE)),
        &RateLimiter::keyed(to_quota(UNREACHED_RATE)),
    );
    let runtime = &tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let other_governor = &RateLimiter::direct(to_quota(UNREACHED_RATE));
    let shared_governor = &Arc::new(RateLimiter::direct(to_quota(UNREACHED_RATE)));
    let layer = &ThrottleLayer::new(Limiter::new(policy));
    let echo = tower::service_fn(|number: u64| std::future::ready(Ok::<_, std::io::Error>(number)));
    let time_governor = || time_calls("governor", || governor.check());
    let time_async = time_per_thread("", 1, true, |_| {
        let entered = runtime.enter();
        move || (black_box(&poll_once(limiter.acquire(1))), &entered, true).2
    });
    let time_lease = time_per_thread("", 1, true, |_| {
        let mut lease = limiter.lease(64);
        move || (black_box(&lease.try_acquire()), true).1
    });
    let time_joint = time_per_thread("", 1, true, |_| {
        let entered = runtime.enter();
        move || (black_box(&poll_once(acquire_all([(limiter, 1), (other, 1)]))), &entered, true).2
    });
    let time_two_waits = time_calls("two governors in turn", || {
        (poll_once(governor.until_ready()), poll_once(other_governor.until_ready()))
    });
    let any = &AnyLimiter::new(Limiter::new(policy));
    let time_any = time_per_thread("", 1, true, |_| {
        let entered = runtime.enter();
        move || (black_box(&poll_once(any.acquire(1))), &entered, true).2
    });
    let rows = [
        ("try", time_calls("", || limiter.try_acquire()), time_governor()),
        ("lease of 64", time_lease, time_governor()),
        ("blocking", time_calls("", || limiter.acquire_blocking(1)), time_governor()),
        ("async", time_async, time_calls("governor", || poll_once(governor.until_ready()))),
        ("`AnyLimiter`", time_any, time_calls("governor", || poll_once(governor.until_ready()))),
        (
            "keyed",
            time_calls("", || keyed.try_acquire(&7u64)),
            time_calls("governor", || keyed_governor.check_key(&7u64)),
        ),
        (
            "`try_acquire_all` of two",
            time_calls("", || try_acquire_all([(limiter, 1), (other, 1)])),
            time_calls("two governors in turn", || (governor.check(), other_governor.check())),
        ),
        ("`acquire_all` of two", time_joint, time_two_waits),
        (
            "`ThrottledStream`",
            time_polls!(
                "",
                runtime,
                stream = ThrottledStream::new(repeat(7u64), limiter),
                stream.next()
            ),
            time_polls!(
                "governor",
                runtime,
                stream = repeat(7u64).ratelimit_stream(governor),
                stream.next()
            ),
        ),
        (
            "`ThrottledSink`",
            time_polls!("", runtime, sink = ThrottledSink::new(drain(), limiter), sink.send(7u64)),
            time_polls!(
                "governor",
                runtime,
                sink = drain().ratelimit_sink(governor),
                sink.send(7u64)
            ),
        ),
        (
            "`ThrottleLayer`",
            time_polls!("", runtime, service = layer.layer(echo), service.call(7)),
            time_polls!("governor in a boxed future", runtime, service = echo, {
                let (governor, response) = (Arc::clone(shared_governor), service.call(7));
                Box::pin(async move { (governor.until_ready().await, response.await).1 })
                    as BoxFuture<'_, _>
            }),
        ),
    ];
    for (interface, ours, peer) in rows {
        report.add_rounds(format!("{name}, {interface}"), 5, vec![ours, peer]);
    }
}

pub fn time_interfaces(report: &mut Report) {
    report.start_section("Every policy and interface", "ns");
    let fastest = Rate::per_second(10_000_000_000);
    let (bucket, window) = (
        TokenBucket::new(fastest),
        SlidingWindow::new(Rate::new(50_000, Duration::from_micros(5))),
    );
    add_policy_rows(report, "TokenBucket at 10¹⁰/s", bucket);
    add_policy_rows(report, "TokenBucket at 1,000/s", SLOW_BUCKET);
    add_policy_rows(report, "SlidingWindow", window);
    add_policy_rows(report, "LeakyBucket", LeakyBucket::new(fastest));
    add_policy_rows(report, "SmoothBursty at 10¹⁰/s", SmoothBursty::new(fastest));
    add_policy_rows(
        report,
        "SmoothWarmingUp",
        SmoothWarmingUp::new(fastest, Duration::from_secs(1)),
    );
    // A tuple's bucket reads the clock at any rate.
    let (tuple, first, second) =
        (&Limiter::new((SLOW_BUCKET, window)), &Limiter::new(SLOW_BUCKET), &Limiter::new(window));
    report.add_row(
        "Tuple of bucket and window, try",
        vec![
            time_calls("", || tuple.try_acquire()),
            time_calls("one after the other", || (first.try_acquire(), second.try_acquire())),
        ],
    );
    let exhausted = SmoothWarmingUp::new(EXHAUSTED_RATE, Duration::from_secs(3_600));
    let (warming, governor) =
        (&Limiter::new(exhausted), &RateLimiter::direct(to_quota(EXHAUSTED_RATE)));
    report.add_row(
        "SmoothWarmingUp, refused",
        vec![time_calls("", || warming.try_acquire()), time_calls("governor", || governor.check())],
    );
    // Each permit is reserved behind the last, so the limiter never idles.
    let warming =
        &Limiter::new(SmoothWarmingUp::new(Rate::per_second(1_000_000), Duration::from_secs(1)));
    let governor = &RateLimiter::direct(to_quota(UNREACHED_RATE));
    report.add_row(
        "SmoothWarmingUp, `reserve` while busy",
        vec![
            time_calls("", || warming.reserve(1, Duration::MAX)),
            time_calls("governor", || governor.check()),
        ],
    );
    add_io_row(report);
}

fn add_io_row(report: &mut Report) {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let socket = &std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    std::thread::spawn(move || {
        std::io::copy(
            &mut std::io::BufReader::with_capacity(1 << 20, listener.accept()?.0),
            &mut std::io::sink(),
        )
    });
    let (bytes, buffer) =
        (&Limiter::new(TokenBucket::new(Rate::per_second(10_000_000_000))), &vec![7u8; 64 << 10]);
    let throttled = time_per_thread("", 1, true, |_| {
        let mut writer = ThrottledIo::new(socket, bytes);
        move || writer.write_all(buffer).is_ok()
    });
    report.add_row(
        "`ThrottledIo`, 64 KiB to a socket",
        vec![
            throttled,
            time_shared("bare socket", 1, true, || { socket }.write_all(buffer).is_ok()),
        ],
    );
}

/// A grant and the settlement of the oldest of `open_count` open grants, after `kept_count` others.
fn time_settlements<P: Policy>(
    policy: P,
    kept_count: usize,
    open_count: usize,
) -> Contender<'static> {
    let measure = move || {
        let clock = ManualClock::new();
        let limiter = Limiter::with_clock(policy, clock.clone());
        let acquire =
            || (clock.advance(Duration::from_millis(1)), limiter.try_acquire_n(2).unwrap()).1;
        let mut open: VecDeque<_> =
            (0..kept_count + open_count).map(|_| acquire()).skip(kept_count).collect();
        let start = Instant::now();
        for _ in 0..20 {
            open.push_back(acquire());
            limiter.settle_grant(open.pop_front().unwrap(), 1);
        }
        start.elapsed().as_nanos() as f64 / 20.0
    };
    ("", Box::new(measure))
}

pub fn time_settlement(report: &mut Report) {
    report.start_section("A grant and a settlement", "ns");
    let bucket = TokenBucket::new(Rate::per_day(1_000_000));
    for open_count in [0, 10] {
        report.add_row(
            format!("Bucket, {open_count} later grants"),
            vec![time_settlements(bucket, 100, open_count)],
        );
    }
    for (count, kept_count, open_count) in [
        (100, 10, 0),
        (100, 10, 10),
        (100_000, 10_000, 10),
        (4_000_000, 10_000, 10),
        (4_000_000, 0, 10_000),
        (150_000_000, 10_000, 500),
    ] {
        let label =
            format!("Window of {count}, {kept_count} earlier and {open_count} later grants");
        report.add_rounds(
            label,
            3,
            vec![time_settlements(
                SlidingWindow::new(Rate::per_minute(count)),
                kept_count,
                open_count,
            )],
        );
    }
}
