//! The response fields that describe a limit.

use std::fmt::Write;
use std::sync::Arc;

use ::http::header::Entry;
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
pub struct HeaderTemplate {
    style: Headers,
    rate: Rate,
    /// Whether permits come back all at once, and not at the rate.
    has_boundary: bool,
    /// `"name`, as both fields start.
    identifier: String,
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
            Headers::Ietf => to_header_value(format!("{quoted}\";q={quota};w={window}").as_bytes()),
            _ => rate.count.into(),
        };
        Self { style, rate, has_boundary, identifier: quoted, policy }
    }

    /// For a response that has an inner layer's policy. Returns the identifier, which must not stand for two.
    #[cold]
    fn append_numbered_policy(&self, sink: &mut impl FieldSink) -> String {
        let (lines, identifier) = (sink.collect_lines(FieldName::Policy), &self.identifier);
        let is_unused = |name: &String| !lines.contains(&format!("{name}\";"));
        let numbered = (2..).map(|number| format!("{identifier} #{number}"));
        let name =
            std::iter::once(identifier.clone()).chain(numbered).find(is_unused).unwrap_or_default();
        let parameters = String::from_utf8_lossy(&self.policy.as_bytes()[identifier.len()..]);
        sink.append_field(FieldName::Policy, format!("{name}{parameters}"));
        name
    }
}

/// A client's status under one rule and rate.
pub struct ResponseFields {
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
        match self.template.style {
            Headers::Ietf => self.write_ietf_fields(sink),
            Headers::XRateLimit => self.write_x_fields(sink),
            Headers::None => {}
        }
    }

    /// Both are lists, so what an inner layer wrote stays.
    fn write_ietf_fields(&self, sink: &mut impl FieldSink) {
        let HeaderTemplate { rate, has_boundary, identifier, policy, .. } = &*self.template;
        let (remaining, reset_seconds) =
            (self.remaining.min(MAX_INTEGER), self.reset_after.div_ceil(SECOND));
        // Clients may send `r` requests in `t` seconds, so that must not exceed the rate.
        let earned_permits = if *has_boundary && reset_seconds > 0 { 0 } else { remaining };
        let earning_nanos =
            (u128::from(earned_permits) * u128::from(rate.period)).div_ceil(rate.count.into());
        let seconds =
            u64::try_from(earning_nanos).unwrap_or(u64::MAX).div_ceil(SECOND).max(reset_seconds);
        let numbered = (!sink.try_insert_field(FieldName::Policy, policy))
            .then(|| self.template.append_numbered_policy(sink));
        let (mut remaining_buffer, mut seconds_buffer) = (itoa::Buffer::new(), itoa::Buffer::new());
        let [identifier, remaining, seconds] = [
            numbered.as_ref().unwrap_or(identifier),
            remaining_buffer.format(remaining),
            seconds_buffer.format(seconds),
        ];
        // With an exact capacity, the value takes the allocation over.
        let mut value =
            String::with_capacity(identifier.len() + remaining.len() + seconds.len() + 7);
        value.push_str(identifier);
        value.push_str("\";r=");
        value.push_str(remaining);
        value.push_str(";t=");
        value.push_str(seconds);
        sink.append_field(FieldName::Status, value);
    }

    /// These hold one limit, so the tightest layer writes all three.
    fn write_x_fields(&self, sink: &mut impl FieldSink) {
        let remaining = self.remaining.min(MAX_INTEGER);
        if !sink.try_insert_field(FieldName::XLimit, &self.template.policy) {
            if sink
                .collect_lines(FieldName::XRemaining)
                .trim()
                .parse()
                .is_ok_and(|inner: u64| inner <= remaining)
            {
                return;
            }
            sink.replace_field(FieldName::XLimit, self.template.policy.as_bytes());
        }
        for (name, number) in [
            (FieldName::XRemaining, remaining),
            (FieldName::XReset, self.reset_after.div_ceil(SECOND)),
        ] {
            sink.replace_field(name, itoa::Buffer::new().format(number).as_bytes());
        }
    }
}

/// Each name in the types of each framework. They are constants, since a clone of a static one is an indirect call.
macro_rules! declare_names {
    ($($variant:ident = $name:literal),+) => {
        #[derive(Clone, Copy)]
        pub enum FieldName {
            $($variant),+
        }

        impl FieldName {
            #[inline(always)]
            fn to_header_name(self) -> HeaderName {
                match self {
                    $(Self::$variant => const { HeaderName::from_static($name) }),+
                }
            }

            #[cfg(feature = "actix")]
            #[inline(always)]
            pub fn to_actix_name(self) -> actix_web::http::header::HeaderName {
                match self {
                    $(Self::$variant => const { actix_web::http::header::HeaderName::from_static($name) }),+
                }
            }
        }
    };
}

declare_names!(
    Policy = "ratelimit-policy",
    Status = "ratelimit",
    XLimit = "x-ratelimit-limit",
    XRemaining = "x-ratelimit-remaining",
    XReset = "x-ratelimit-reset"
);

/// A response's headers, in any framework's type.
pub trait FieldSink {
    /// Returns false, and changes nothing, if there is such a field already.
    fn try_insert_field(&mut self, name: FieldName, value: &HeaderValue) -> bool;

    fn append_field(&mut self, name: FieldName, value: String);

    fn replace_field(&mut self, name: FieldName, value: &[u8]);

    /// The field's values, each followed by a line feed.
    fn collect_lines(&self, name: FieldName) -> String;
}

impl FieldSink for HeaderMap {
    #[inline(always)]
    fn try_insert_field(&mut self, name: FieldName, value: &HeaderValue) -> bool {
        let Entry::Vacant(entry) = self.entry(name.to_header_name()) else { return false };
        entry.insert(value.clone());
        true
    }

    #[inline(always)]
    fn append_field(&mut self, name: FieldName, value: String) {
        self.append(
            name.to_header_name(),
            value.try_into().expect("names are escaped to printable ASCII"),
        );
    }

    fn replace_field(&mut self, name: FieldName, value: &[u8]) {
        self.insert(name.to_header_name(), to_header_value(value));
    }

    fn collect_lines(&self, name: FieldName) -> String {
        self.get_all(name.to_header_name())
            .iter()
            .flat_map(|line| [line.to_str().unwrap_or_default(), "\n"])
            .collect()
    }
}

#[inline]
fn to_header_value(text: &[u8]) -> HeaderValue {
    match text {
        [digit @ b'0'..=b'9'] => {
            let index = usize::from(digit - b'0');
            HeaderValue::from_static(&"0123456789"[index..=index])
        }
        _ => HeaderValue::from_bytes(text).expect("names are escaped to printable ASCII"),
    }
}

pub fn format_number(number: u64) -> HeaderValue {
    to_header_value(itoa::Buffer::new().format(number).as_bytes())
}
