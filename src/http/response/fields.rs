//! The response fields that describe a limit.

use std::fmt::Write;
use std::sync::Arc;

use ::http::{HeaderMap, HeaderName, HeaderValue};

use crate::AnyPolicy;
use crate::algorithm::any::AnyAlgorithm;
use crate::rate::{Rate, SECOND, compute_gcd};

/// The largest integer that a structured field can hold.
const MAX_INTEGER: u64 = 999_999_999_999_999;

/// The fields in which responses describe the tightest rule.
///
/// ```
/// use atomic_limiter::http::{Headers, RateLimitLayer};
///
/// let builder = RateLimitLayer::builder().headers(Headers::XRateLimit);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Headers {
    /// `RateLimit-Policy` and `RateLimit`.
    #[default]
    Ietf,
    /// `X-RateLimit-Limit`, `X-RateLimit-Remaining`, and `X-RateLimit-Reset` in seconds from now.
    XRateLimit,
    /// None. A refusal still has `Retry-After`.
    None,
}

/// The parts of the fields that one rule and rate always have.
pub(crate) struct HeaderTemplate {
    style: Headers,
    rate: Rate,
    /// Whether permits come back all at once, and not at the rate.
    has_boundary: bool,
    /// `"name";r=`
    prefix: String,
    /// `RateLimit-Policy`, or `X-RateLimit-Limit`.
    policy: HeaderValue,
}

impl HeaderTemplate {
    pub fn new(style: Headers, name: &str, policy: &AnyPolicy) -> Self {
        let (rate, has_boundary) =
            (policy.get_rate(), matches!(policy.0, AnyAlgorithm::FixedWindow(_)));
        let mut quoted = String::from('"');
        for byte in name.bytes() {
            let _infallible = match byte {
                b'"' | b'\\' => write!(quoted, "\\{}", char::from(byte)),
                b' '..=b'~' => write!(quoted, "{}", char::from(byte)),
                _ => write!(quoted, "%{byte:02X}"),
            };
        }
        // The window must be whole seconds, so 1/250ms is 4 in 1 s.
        let period_count = u128::from(SECOND) / compute_gcd(rate.period.into(), SECOND.into());
        let [quota, window] = [
            u128::from(rate.count) * period_count,
            u128::from(rate.period) * period_count / u128::from(SECOND),
        ]
        .map(|number| number.min(MAX_INTEGER.into()));
        let policy = match style {
            Headers::Ietf => to_header_value(format!("{quoted}\";q={quota};w={window}").into()),
            _ => rate.count.into(),
        };
        Self { style, rate, has_boundary, prefix: format!("{quoted}\";r="), policy }
    }
}

/// A client's status under one rule and rate.
pub(crate) struct ResponseFields {
    pub template: Arc<HeaderTemplate>,
    pub remaining: u64,
    /// Nanoseconds until the limit has recovered or, on a refusal, until the request fits.
    pub reset_after: u64,
}

impl ResponseFields {
    #[inline]
    pub fn new(template: &Arc<HeaderTemplate>, status: crate::algorithm::QuotaStatus) -> Self {
        Self {
            template: Arc::clone(template),
            remaining: status.remaining,
            reset_after: status.reset_at.saturating_sub(status.now),
        }
    }

    #[inline]
    pub fn write_fields(&self, sink: &mut impl FieldSink) {
        let HeaderTemplate { style, rate, has_boundary, prefix, policy } = &*self.template;
        let (remaining, reset_seconds) =
            (self.remaining.min(MAX_INTEGER), self.reset_after.div_ceil(SECOND));
        match style {
            Headers::Ietf => {
                // Clients may send `r` requests in `t` seconds, so that must not exceed the rate.
                let earned_permits = if *has_boundary && reset_seconds > 0 { 0 } else { remaining };
                let earning_seconds = (u128::from(earned_permits) * u128::from(rate.period))
                    .div_ceil(u128::from(rate.count) * u128::from(SECOND));
                let seconds = earning_seconds.max(reset_seconds.into()).min(MAX_INTEGER.into());
                let (mut remaining_text, mut seconds_text) =
                    (itoa::Buffer::new(), itoa::Buffer::new());
                let value = [
                    prefix.as_bytes(),
                    remaining_text.format(remaining).as_bytes(),
                    b";t=",
                    seconds_text.format(seconds as u64).as_bytes(),
                ];
                // Both are lists, so what an inner layer wrote stays.
                sink.append_field(const { FieldName::new("ratelimit-policy") }, policy.clone());
                sink.append_field(
                    const { FieldName::new("ratelimit") },
                    to_header_value(value.concat()),
                );
            }
            Headers::XRateLimit => {
                const REMAINING: FieldName = FieldName::new("x-ratelimit-remaining");
                let inner_remaining = sink
                    .get_field(REMAINING)
                    .and_then(|value| str::from_utf8(value).ok()?.parse::<u64>().ok());
                // These hold one limit, so the tightest layer writes all three.
                if inner_remaining.is_none_or(|inner_remaining| remaining < inner_remaining) {
                    sink.replace_field(
                        const { FieldName::new("x-ratelimit-limit") },
                        policy.clone(),
                    );
                    sink.replace_field(REMAINING, format_number(remaining));
                    let reset = format_number(reset_seconds);
                    sink.replace_field(const { FieldName::new("x-ratelimit-reset") }, reset);
                }
            }
            Headers::None => {}
        }
    }
}

/// A name as `http` has it, and as text for a framework with other types.
pub(crate) struct FieldName(HeaderName, #[cfg(feature = "actix")] pub &'static str);

impl FieldName {
    const fn new(name: &'static str) -> Self {
        Self(
            HeaderName::from_static(name),
            #[cfg(feature = "actix")]
            name,
        )
    }
}

/// A response's headers, in any framework's type.
pub(crate) trait FieldSink {
    fn get_field(&self, name: FieldName) -> Option<&[u8]>;

    fn append_field(&mut self, name: FieldName, value: HeaderValue);

    fn replace_field(&mut self, name: FieldName, value: HeaderValue);
}

impl FieldSink for HeaderMap {
    #[inline]
    fn get_field(&self, name: FieldName) -> Option<&[u8]> {
        self.get(name.0).map(HeaderValue::as_bytes)
    }

    #[inline]
    fn append_field(&mut self, name: FieldName, value: HeaderValue) {
        self.append(name.0, value);
    }

    #[inline]
    fn replace_field(&mut self, name: FieldName, value: HeaderValue) {
        self.insert(name.0, value);
    }
}

fn to_header_value(text: Vec<u8>) -> HeaderValue {
    HeaderValue::try_from(text).expect("names are escaped to printable ASCII")
}

#[inline]
pub(crate) fn format_number(number: u64) -> HeaderValue {
    match usize::try_from(number) {
        Ok(digit @ ..10) => HeaderValue::from_static(&"0123456789"[digit..=digit]),
        _ => to_header_value(itoa::Buffer::new().format(number).into()),
    }
}
