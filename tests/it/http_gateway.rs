//! Plans, conditions, settlement, reloading and inspection, on the tower layer.

use std::collections::VecDeque;
use std::convert::Infallible;

use atomic_limiter::http::{ActualCost, Config, Key, RateLimitLayer, Rule, RuleStatus};
use atomic_limiter::{ManualClock, Rate, TokenBucket};
use http::{Request, Response};
use tower::limit::ConcurrencyLimit;
use tower::{Layer, Service, ServiceExt, service_fn};

use crate::http::{
    Log, create_layer, create_request, poll_once, send_line, send_request, start_request,
};
use crate::support::millis;

fn count_granted(layer: &RateLimitLayer, line: &str, headers: &[(&str, &str)]) -> usize {
    (0..20)
        .filter(|_| send_request(layer, create_request(line, "192.0.2.1", headers)).status() == 200)
        .count()
}

fn parse_config(text: &str) -> Config {
    toml::from_str(text).unwrap()
}

#[test]
fn overrides_rates_paths_and_cost_apply() {
    let (layer, clock) = create_layer(
        "[[rule]]\nname='api'\npath=['/a', '/b/**']\nrate=['4/s', '6/day']\nkey='header:k'\ncost=2\noverrides={pro='10/s', probe=' Unlimited'}",
    );
    assert_eq!(
        ["free", "pro", "probe"].map(|key| count_granted(&layer, "GET /a", &[("k", key)])),
        [2, 5, 20]
    );
    clock.advance(millis(1_000));
    assert_eq!(count_granted(&layer, "GET /b/c", &[("k", "free")]), 1);
    for (key, expected) in [("free", r#""api-2";q=6;w=86400"#), ("pro", r#""api";q=10;w=1"#)] {
        assert_eq!(
            send_request(&layer, create_request("GET /a", "::1", &[("k", key)])).headers()["ratelimit-policy"],
            expected
        );
    }
}

#[cfg(feature = "calendar")]
#[test]
fn daily_quota_of_manual_grants_its_count_in_a_day() {
    let plans = include_str!("../../docs/http.md").split("## Plans").nth(1).unwrap();
    let (layer, clock) =
        create_layer(plans.split("```").nth(1).unwrap().trim_start_matches("toml"));
    let send_key = |customer: &'static str| {
        let mut request = create_request("GET /api/a", "::1", &[]);
        request
            .extensions_mut()
            .insert(atomic_limiter::http::Attributes::from_iter([("customer", customer)]));
        send_request(&layer, request)
    };
    // Paris is an hour ahead of the clock.
    clock.advance(millis(23 * 3_600_000));
    let mut counts = [0; 2];
    for _ in 0..86_400 / 100 {
        for (count, key) in counts.iter_mut().zip(["free", "customer-17"]) {
            *count += (0..40).filter(|_| send_key(key).status() == 200).count();
        }
        clock.advance(millis(99_990));
    }
    assert_eq!(counts, [1_000, 20_000]);
    assert_eq!(send_key("free").headers()["retry-after"], "9");
    clock.advance(millis(8_640));
    assert_eq!(send_key("free").status(), 200);
}

#[cfg(feature = "calendar")]
#[test]
fn fixed_window_settings_apply_or_name_cause() {
    let (layer, clock) = create_layer(
        "rule=[{path='/**', rate=['5/month', '9/min'], policy='Fixed_Window', time_zone='Asia/Tokyo'}]",
    );
    clock.advance(millis(30 * 86_400_000));
    assert_eq!(send_line(&layer, "GET /").headers()["ratelimit"], r#""/**";r=4;t=54000"#);
    let (layer, _) = create_layer("rule=[{path='/**', rate=[{rate='1/s', burst=7}, '99/month']}]");
    assert_eq!(count_granted(&layer, "GET /", &[]), 7);
    let (layer, _) = create_layer(
        "rule=[{path='/**', key='ip', policy='sliding-window', rate={rate='5/day', policy='fixed-window', time_zone='Asia/Tokyo'}, overrides={'192.0.2.1'='2/month'}}]",
    );
    assert_eq!(send_line(&layer, "GET /").headers()["ratelimit"], r#""/**";r=1;t=2646000"#);
    for (settings, cause) in [
        ("rate={rate='5/s', burst=2}, burst=4", "both"),
        ("rate=['0/month', '5/s']", "above 0"),
        ("rate='5/day', time_zone='UTC'", "applies to none"),
        ("rate={rate='5/day', time_zone='UTC'}", "has no time_zone"),
        ("rate={rate='5/h', policy='fixed-window', time_zone='UTC'}", "one day"),
        ("rate='5/month', time_zone='Tokio'", "Tokio"),
        ("rate='5/month', policy='token-bucket'", "months differ"),
        ("rate='5/month', burst=3", "has no burst"),
        ("rate=[{rate='5/day', zone='UTC'}]", "\"zone\""),
        ("rate=[{policy='fixed-window'}]", "rate is missing"),
    ] {
        let config = parse_config(&format!("rule=[{{path='/**', {settings}}}]"));
        let error = RateLimitLayer::from_config(config).unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains("rule 1"), "{error}");
    }
}

#[test]
fn policy_selector_and_condition_read_request() {
    let [free, pro] = [2, 9].map(|count| TokenBucket::new(Rate::per_hour(count)));
    let rule = Rule::new("/**", free)
        .key(Key::header("k"))
        .with_policy_selector(move |request| request.headers.contains_key("pro").then_some(pro))
        .with_condition(|request| request.uri.query().is_none());
    let layer = RateLimitLayer::builder().rule(rule).clock(ManualClock::new()).build().unwrap();
    assert_eq!(count_granted(&layer, "GET /", &[("k", "a")]), 2);
    assert_eq!(count_granted(&layer, "GET /", &[("k", "b"), ("pro", "")]), 9);
    assert_eq!(count_granted(&layer, "GET /?q", &[("k", "a")]), 20);
}

#[test]
fn match_headers_and_exempt_networks_select_requests() {
    let (layer, _) = create_layer(
        "exempt=['127.0.0.0/8', '2001:db8::1']\ntrusted_proxies='127.0.0.2'\nrule=[{path='/**', rate='1/h', match_headers={X-Plan=['free', 'trial']}}]",
    );
    assert_eq!(
        [" FREE", "trial", "pro"].map(|plan| count_granted(&layer, "GET /", &[("x-plan", plan)])),
        [1, 0, 20]
    );
    let get_status = |peer| {
        send_request(
            &layer,
            create_request("GET /", peer, &[("x-plan", "free"), ("x-forwarded-for", "192.0.2.1")]),
        )
        .status()
    };
    assert_eq!(
        ["127.0.0.1", "::ffff:127.9.9.9", "2001:db8::1", "2001:db8::2", "127.0.0.2"]
            .map(get_status),
        [200, 200, 200, 429, 429]
    );
    let error = RateLimitLayer::from_config(parse_config(
        "exempt=['10.0.0.0/33']\nrule=[{path='/', rate='1/s'}]",
    ))
    .unwrap_err();
    assert!(error.to_string().contains("not an address or a network"), "{error}");
}

#[test]
fn charge_statuses_bound_parallel_requests_and_refund_successes() {
    for policy in ["token-bucket", "sliding-window"] {
        let (layer, clock) = create_layer(&format!(
            "rule=[{{path='/**', rate='5/15m', key='ip', policy='{policy}', charge_statuses=[401]}}]"
        ));
        let respond = |request: Request<()>| {
            std::future::ready(
                Response::builder()
                    .status(&request.uri().path()[1..])
                    .body(())
                    .map_err(|_| -> Infallible { unreachable!() }),
            )
        };
        let mut service = layer.layer(service_fn(respond));
        let mut start_line = |line| Box::pin(service.call(create_request(line, "::1", &[])));
        for _ in 0..9 {
            let responses = [(); 6].map(|()| (start_line("GET /200"), clock.advance(millis(0))).0);
            assert_eq!(
                responses.map(|mut response| poll_once(response.as_mut()).unwrap().status()),
                [200, 200, 200, 200, 200, 429]
            );
            clock.advance(millis(10));
        }
        drop(start_line("GET /200"));
        assert_eq!(
            [(); 5].map(|()| poll_once(start_line("GET /401").as_mut()).unwrap().status()),
            [401, 401, 401, 401, 429]
        );
    }
}

#[test]
fn handler_reads_status_and_settles_cost() {
    let builder =
        parse_config("rule=[{name='tokens', path='/**', rate='100/h', cost=40, settle_cost=true}]")
            .into_builder()
            .unwrap();
    let layer = builder.with_status_extension().clock(ManualClock::new()).build().unwrap();
    let respond = |request: Request<()>| {
        let RuleStatus { rule, status, .. } = request.extensions().get().copied().unwrap();
        std::future::ready(Ok(Response::builder()
            .header(rule, status.remaining)
            .extension(ActualCost(5))
            .body(())
            .unwrap()))
    };
    let mut service = layer.layer(service_fn(respond));
    for (before, after) in [("60", "r=95"), ("55", "r=90")] {
        let response = poll_once(std::pin::pin!(service.call(Request::new(())))).unwrap();
        assert!(
            response.headers()["tokens"] == before
                && response.headers()["ratelimit"].to_str().unwrap().contains(after)
        );
    }
}

#[test]
fn reload_keeps_state_of_remaining_rules() {
    let (layer, _) = create_layer(
        "rule=[{path='/a', rate='3/h'}, {name='b', path='/b', rate='3/h', key='ip', policy='sliding-window'}]",
    );
    let clone = layer.clone();
    assert!(["GET /a", "GET /b"].iter().all(|line| send_line(&layer, line).status() == 200));
    let error = layer.reload_config(parse_config("rule=[{name='b', path='/b', rate='99/h', key='ip', policy='sliding-window'}, {path='/{', rate='1/s'}]")).unwrap_err();
    assert!(error.to_string().contains("rule 2"), "{error}");
    assert_eq!(smol::block_on(layer.get_key_status("b", "192.0.2.1")).unwrap().limit, 3);
    let rules = "rule=[{name='b', path='/b', rate='9/h', key='ip', policy='sliding-window'}, {path='/a', rate='15/h'}, {path='a', rate='3 per hour'}]";
    layer.reload_config(parse_config(rules)).unwrap();
    assert_eq!(["GET /a", "GET /b"].map(|line| count_granted(&clone, line, &[])), [2, 8]);
}

#[test]
fn reload_under_traffic_creates_no_permits() {
    let create_config =
        |count| format!("rule=[{{name='a', path='/**', rate='{count}/day', burst=500, key='ip'}}]");
    let (layer, _) = create_layer(&create_config(1));
    let counts = std::thread::scope(|scope| {
        let threads = [(); 3].map(|()| {
            scope.spawn(|| (0..20).map(|_| count_granted(&layer, "GET /", &[])).sum::<usize>())
        });
        (2..60).for_each(|count| layer.reload_config(parse_config(&create_config(count))).unwrap());
        threads.map(|thread| thread.join().unwrap())
    });
    assert_eq!(counts.iter().sum::<usize>(), 500);
}

#[tokio::test]
async fn inspection_accepts_keys_as_typed() {
    let (layer, _) = create_layer(
        "rule=[{name='ip', path='/**', rate='5/h', key='ip'}, {name='token', path='/**', rate='9/h', key='header:authorization'}]",
    );
    send_request(&layer, create_request("GET /", "2001:db8::1", &[("authorization", "Bearer t")]));
    send_line(&layer, "GET /");
    let get_remaining =
        async |rule, key| layer.get_key_status(rule, key).await.map(|status| status.remaining);
    for key in [" 2001:DB8::2 ", "2001:db8::/56", "[2001:db8::1]:80", "192.0.2.1"] {
        assert_eq!(get_remaining("ip", key).await, Some(4), "{key}");
    }
    assert_eq!(
        (get_remaining("token", "bearer  t").await, get_remaining("token", "192.0.2.1").await),
        (Some(8), Some(8))
    );
    assert_eq!(
        (get_remaining("ip", "ann").await, get_remaining("other", "::1").await),
        (None, None)
    );
    assert!(layer.reset_key("token", "Bearer t").await && !layer.reset_key("ip", "ann").await);
    assert_eq!(get_remaining("token", "Bearer t").await, Some(9));
}

#[test]
fn disconnecting_clients_leave_no_debt() {
    let (layer, clock) = create_layer("rule=[{path='/**', rate='10/s', max_wait='5s'}]");
    let (mut waiting, mut served_counts) = (VecDeque::new(), [0; 3]);
    for step in 0..450 {
        waiting.push_back((
            step,
            Box::pin(start_request(&layer, create_request("GET /", "::1", &[]))),
        ));
        waiting.retain_mut(|(arrived_at, response)| {
            let status = poll_once(response.as_mut()).map(|response| response.status());
            served_counts[step / 150] += usize::from(status.is_some_and(|status| status == 200));
            status.is_none() && step - *arrived_at < 30
        });
        clock.advance(millis(1_000) / 30);
    }
    assert!(served_counts.iter().all(|count| (49..=60).contains(count)), "{served_counts:?}");
}

#[test]
fn delayed_request_is_charged_to_every_rule_at_one_time() {
    let (layer, clock) = create_layer(
        "rule=[{path='/slow', rate='1/5s', max_wait='9s'}, {path='/**', rate='2/s', policy='sliding-window'}]",
    );
    assert_eq!(send_line(&layer, "GET /slow").status(), 200);
    let mut delayed = Box::pin(start_request(&layer, create_request("GET /slow", "::1", &[])));
    assert!(poll_once(delayed.as_mut()).is_none());
    clock.advance(millis(5_000));
    assert_eq!(poll_once(delayed.as_mut()).unwrap().status(), 200);
    assert_eq!(count_granted(&layer, "GET /other", &[]), 1);
}

#[test]
fn delay_and_refusal_release_inner_capacity() {
    let (layer, clock) = create_layer("rule=[{path='/**', rate='1/s', max_wait='1s'}]");
    let mut service = layer.layer(ConcurrencyLimit::new(
        service_fn(|_| std::future::ready(Ok::<_, Infallible>(Response::new(())))),
        1,
    ));
    let mut start_call =
        || Box::pin(poll_once(std::pin::pin!(service.ready())).unwrap().call(Request::new(())));
    assert_eq!(poll_once(start_call().as_mut()).unwrap().status(), 200);
    let mut delayed = start_call();
    assert!(poll_once(delayed.as_mut()).is_none());
    assert_eq!(poll_once(start_call().as_mut()).unwrap().status(), 429);
    clock.advance(millis(1_000));
    assert_eq!(poll_once(delayed.as_mut()).unwrap().status(), 200);
}

#[test]
fn grpc_refusal_needs_post_and_fits_i32() {
    let (layer, _) = create_layer("rule=[{path='/**', rate='1/y'}]");
    let [_, get, post] = ["GET /", "GET /", "POST /"].map(|line| {
        send_request(&layer, create_request(line, "::1", &[("content-type", "application/grpc")]))
    });
    assert_eq!(get.status(), 429);
    assert_eq!(post.headers()["grpc-retry-pushback-ms"], "2147483647");
}

#[test]
fn fields_advertise_no_more_than_policy_rate() {
    assert_eq!(
        send_line(&create_layer("rule=[{name='a', path='/**', rate='1000/h'}]").0, "GET /")
            .headers()["ratelimit"],
        r#""a";r=999;t=3597"#
    );
}

#[test]
fn nested_layers_write_tightest_x_ratelimit_set() {
    for rates in [["1/h", "1000/h"], ["1000/h", "1/h"]] {
        let [outer, inner] = rates.map(|rate| {
            create_layer(&format!("headers='x-ratelimit'\nrule=[{{path='/**', rate='{rate}'}}]")).0
        });
        let service =
            outer.layer(inner.layer(service_fn(|_| std::future::ready(Ok(Response::new(()))))));
        let response = poll_once(std::pin::pin!(service.oneshot(Request::new(())))).unwrap();
        assert_eq!(
            ["limit", "remaining", "reset"]
                .map(|name| response.headers()[format!("x-ratelimit-{name}")].clone()),
            ["1", "0", "3600"]
        );
    }
}

#[test]
fn refusal_flood_logs_bounded_events_with_dropped_count() {
    let ((log, _guard), (layer, clock)) =
        (Log::capture_events(), create_layer("rule=[{path='/**', name='a', rate='1/h'}]"));
    let line = format!("GET /{}", "a".repeat(8_000));
    (0..=1_000).for_each(|_| _ = send_line(&layer, &line));
    clock.advance(millis(100));
    send_line(&layer, &line);
    let text = log.get_text();
    assert!(
        text.lines().count() == 51 && text.len() < 30_000 && text.ends_with("dropped_events=950\n"),
        "{}",
        text.len()
    );
}

#[cfg(feature = "metrics")]
#[test]
fn metrics_count_decisions_without_keys_or_paths() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || {
        let (layer, clock) = create_layer(
            "rule=[{name='a\"b', path='/**', rate='3/s', key='header:k', max_wait='400ms'}]",
        );
        let mut responses: Vec<_> = (0..6)
            .map(|_| {
                Box::pin(start_request(
                    &layer,
                    create_request("GET /secret", "::1", &[("k", "secret")]),
                ))
            })
            .collect();
        responses.retain_mut(|response| poll_once(response.as_mut()).is_none());
        clock.advance(millis(400));
        assert!(poll_once(responses[0].as_mut()).is_some());
        layer.report_metrics();
    });
    let text = recorder.handle().render();
    for line in [
        r#"_decisions_total{rule="a\"b",outcome="granted"} 4"#,
        r#"outcome="refused"} 2"#,
        r#"_keys{rule="a\"b"} 1"#,
        r#"_wait_seconds_count{rule="a\"b"} 1"#,
    ] {
        assert!(text.contains(line) && !text.contains("secret"), "{line} in {text}");
    }
}

#[test]
fn reload_keeps_rule_with_closure() {
    let rule = Rule::new("/api/**", TokenBucket::new(Rate::per_hour(3))).key(Key::custom(|_| None));
    let layer = RateLimitLayer::builder().rule(rule).clock(ManualClock::new()).build().unwrap();
    layer.reload_config(parse_config("[[rule]]\npath='/other'\nrate='5/h'")).unwrap();
    assert_eq!(["GET /api/a", "GET /other"].map(|line| count_granted(&layer, line, &[])), [3, 5]);
}

#[test]
fn reload_to_another_algorithm_creates_no_permits() {
    for key in ["ip", "global"] {
        let create_config = |policy| {
            format!("rule=[{{name='a', path='/**', rate='9/h', key='{key}', policy='{policy}'}}]")
        };
        let (layer, _) = create_layer(&create_config("token-bucket"));
        for policy in ["sliding-window", "token-bucket", "sliding-window"] {
            assert_eq!(send_line(&layer, "GET /").status(), 200);
            layer.reload_config(parse_config(&create_config(policy))).unwrap();
        }
        assert_eq!(count_granted(&layer, "GET /", &[]), 6, "{key}");
    }
}
