//! `ServerFeedback`, in each dialect.

use std::time::Duration;

use atomic_limiter::adapter::ServerFeedback;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

/// 1,800,000,000 in Unix seconds.
const DATE: &str = "date: Fri, 15 Jan 2027 08:00:00 GMT";

/// `fields` are separated by `|`.
fn parse_feedback(status: u16, fields: &str) -> ServerFeedback {
    let mut headers = HeaderMap::new();
    for (name, value) in fields.split('|').chain([DATE]).filter_map(|line| line.split_once(':')) {
        headers.append(
            name.trim().parse::<HeaderName>().unwrap(),
            HeaderValue::from_bytes(value.as_bytes()).unwrap(),
        );
    }
    ServerFeedback::from_response(StatusCode::from_u16(status).unwrap(), &headers)
}

/// The limit, the remaining count and the reset in ms.
fn parse_requests(fields: &str) -> Option<(u64, u64, u128)> {
    let status = parse_feedback(200, fields).requests?;
    Some((status.limit, status.remaining, status.reset_after.as_millis()))
}

#[test]
fn each_dialect_gives_its_status() {
    for (fields, expected) in [
        (r#"RateLimit: "api";r=42;t=18"#, (0, 42, 18_000)),
        (
            r#"RateLimit: "api"; A=42; W=18 | RateLimit-Policy: "other";q=5, "api";q=100;w=60"#,
            (100, 42, 18_000),
        ),
        (
            r#"RateLimit: "burst";r=9;t=1, "day";r=0;t=500 | RateLimit: "hour";r=0;t=20"#,
            (0, 0, 500_000),
        ),
        (
            r#"RateLimit: "a";r=1;t=5, "b";r=9;t=5 | RateLimit-Policy: "a";q=5;qu="content-bytes""#,
            (0, 9, 5_000),
        ),
        ("RateLimit: limit=100, remaining=42, reset=0", (100, 42, 1_000)),
        (
            "RateLimit-Limit: 100, 100;w=60 | RateLimit-Remaining: 42 | RateLimit-Reset: 18",
            (100, 42, 18_000),
        ),
        (
            "X-RateLimit-Limit: 5000 | X-RateLimit-Remaining: 42 | X-RateLimit-Reset: 1800000018",
            (5_000, 42, 18_000),
        ),
        ("X-Rate-Limit-Remaining: 42.0 | X-Rate-Limit-Reset: 1800000018500", (0, 42, 18_500)),
        ("X-RateLimit-Remaining: 0 | X-RateLimit-Reset: 1800000000", (0, 0, 1_000)),
        ("X-RateLimit-Remaining: 42 | X-RateLimit-Reset: 18", (0, 42, 18_000)),
        (
            "X-RateLimit-Remaining: 4 | X-RateLimit-Reset: 1800000099.5 | X-RateLimit-Reset-After: 1.25",
            (0, 4, 1_250),
        ),
        ("x-ratelimit-remaining-requests: 42 | x-ratelimit-reset-requests: 12ms", (0, 42, 12)),
        (
            "x-ratelimit-remaining-requests: 42 | x-ratelimit-reset-requests: 1H6M0.5S",
            (0, 42, 3_960_500),
        ),
        (
            "anthropic-ratelimit-requests-remaining: 42 | anthropic-ratelimit-requests-reset: 2027-01-15T09:00:18+01:00",
            (0, 42, 18_000),
        ),
        (
            "X-RateLimit-Remaining: 1,000 | X-RateLimit-Reset: fri, 15 jan 2027 08:00:18 UTC",
            (0, 1_000, 18_000),
        ),
        (
            "X-RateLimit-Limit: 1, 900 | X-RateLimit-Remaining: 1, 0 | X-RateLimit-Reset: 1, 70",
            (900, 0, 70_000),
        ),
        (
            "X-RateLimit-Remaining: 50 | X-RateLimit-Remaining: 0 | X-RateLimit-Reset: 7",
            (0, 0, 7_000),
        ),
        (r#"RateLimit: "a" ; r = 5; t=1.5; | RateLimit: ?? | RateLimit: "#, (0, 5, 1_500)),
        ("RateLimit: limit=100; remaining=5; reset=10", (100, 5, 10_000)),
        (
            r#"RateLimit: "a";r=0;t=5, "b";r=7;t=99 | RateLimit-Policy: "a";q=50, "b";q=105"#,
            (7, 0, 5_000),
        ),
        ("X-RateLimit-Remaining: 0 | X-RateLimit-Reset: 2592000", (0, 0, 86_400_000)),
    ] {
        assert_eq!(parse_requests(fields), Some(expected), "{fields}");
    }
}

#[test]
fn requests_and_tokens_are_told_apart() {
    for fields in [
        "x-ratelimit-remaining-requests: 5 | x-ratelimit-reset-requests: 1s | x-ratelimit-remaining-tokens: 150000000 | x-ratelimit-reset-tokens: 6m0s",
        "anthropic-ratelimit-requests-remaining: 5 | anthropic-ratelimit-requests-reset: 2027-01-15T08:00:01Z | anthropic-ratelimit-tokens-remaining: 150000000 | anthropic-ratelimit-tokens-reset: 2027-01-15T08:06:00Z",
    ] {
        let ServerFeedback { requests, tokens, .. } = parse_feedback(200, fields);
        let figures = [requests, tokens].map(|status| {
            status
                .map(|status| (status.remaining, status.reset_after.as_secs(), status.is_refilling))
        });
        assert_eq!(figures, [Some((5, 1, true)), Some((150_000_000, 360, true))]);
    }
}

#[test]
fn bad_values_are_ignored() {
    for value in [
        "",
        "-1",
        "-5s",
        "soon",
        "22:14:20",
        "NaN",
        "inf",
        "1e300",
        "99999999999",
        "999999999",
        "1700000000",
        "9999-01-01T00:00:00Z",
        "é",
    ] {
        assert_eq!(
            parse_requests(&format!("X-RateLimit-Remaining: 0 | X-RateLimit-Reset: {value}")),
            None,
            "{value}"
        );
        assert_eq!(parse_requests(&format!(r#"RateLimit: "api";r=0;t={value}"#)), None, "{value}");
        assert_eq!(
            parse_feedback(429, &format!("Retry-After: {value}")).retry_after,
            None,
            "{value}"
        );
    }
    for fields in [
        "X-RateLimit-Remaining: -1 | X-RateLimit-Reset: 5",
        "X-RateLimit-Remaining: 0",
        "X-RateLimit-Reset: 5",
    ] {
        assert_eq!(parse_requests(fields), None, "{fields}");
    }
}

#[test]
fn only_refusals_have_retry_delay() {
    for (status, fields, expected_millis) in [
        (429, "Retry-After: 30", Some(30_000)),
        (503, "Retry-After: Fri, 15 Jan 2027 08:02:00 GMT", Some(120_000)),
        (429, "Retry-After: 1 | retry-after-ms: 250", Some(250)),
        (429, "Retry-After: 2 | retry-after-ms: x", Some(2_000)),
        (429, "Retry-After: 10000000", Some(86_400_000)),
        (429, "Retry-After: 5 | Retry-After: junk | Retry-After: 120", Some(120_000)),
        (429, "retry-after-ms: 1,500", Some(1_500)),
        (301, "Retry-After: 30", None),
    ] {
        assert_eq!(
            parse_feedback(status, fields).retry_after,
            expected_millis.map(Duration::from_millis),
            "{fields}"
        );
    }
}
