//! Reads what a server reports of its rate limits, in each dialect of response fields.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use http::{HeaderMap, StatusCode, header};
use sfv::{BareItem, ListEntry, Parser};

use crate::outcome::ServerStatus;
use crate::store::MAX_SERVER_DELAY;

/// A longer delay is a mistake, such as a timestamp in another unit.
const MAX_PLAUSIBLE_DELAY: Duration = Duration::from_secs(366 * 86_400);

/// A number of seconds from here on is a Unix time, and from a thousand times this in milliseconds.
const MIN_UNIX_SECONDS: f64 = 1e9;

/// A longer field is ignored.
const MAX_FIELD_LENGTH: usize = 4_096;

/// The names of a limit's fields: its size, its remaining count and its reset.
type FieldNames = [&'static str; 3];

const WINDOW_FIELDS: [FieldNames; 3] = [
    ["ratelimit-limit", "ratelimit-remaining", "ratelimit-reset"],
    ["x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset"],
    ["x-rate-limit-limit", "x-rate-limit-remaining", "x-rate-limit-reset"],
];

macro_rules! bucket_fields {
    ($unit:literal) => {
        [
            [
                concat!("x-ratelimit-limit-", $unit),
                concat!("x-ratelimit-remaining-", $unit),
                concat!("x-ratelimit-reset-", $unit),
            ],
            [
                concat!("anthropic-ratelimit-", $unit, "-limit"),
                concat!("anthropic-ratelimit-", $unit, "-remaining"),
                concat!("anthropic-ratelimit-", $unit, "-reset"),
            ],
        ]
    };
}

/// What one response says of the server's limits.
///
/// It reads `Retry-After` and `retry-after-ms`, the IETF drafts' `RateLimit` fields, `X-RateLimit-*` and
/// `X-Rate-Limit-*`, and the fields of OpenAI and Anthropic. An absolute time counts from the response's
/// `Date`. A value that is malformed, negative or over a year away is ignored, and a delay is capped at a day.
///
/// ```
/// use atomic_limiter::adapter::ServerFeedback;
///
/// let response = http::Response::builder()
///     .header("x-ratelimit-remaining-tokens", "1500")
///     .header("x-ratelimit-reset-tokens", "6m0s")
///     .body(())?;
/// let feedback = ServerFeedback::from_response(response.status(), response.headers());
/// assert_eq!((feedback.requests, feedback.tokens.unwrap().remaining), (None, 1_500));
/// # Ok::<(), http::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServerFeedback {
    /// The limit on requests, or one whose unit is not named. Of several, the one with the fewest left.
    pub requests: Option<ServerStatus>,
    /// The limit on a language model's tokens.
    pub tokens: Option<ServerStatus>,
    /// How long to pause, if the status is 429 or 503.
    pub retry_after: Option<Duration>,
}

impl ServerFeedback {
    /// Reads a response's status and fields.
    pub fn from_response(status: StatusCode, headers: &HeaderMap) -> Self {
        let fields = Fields(headers);
        let windows = WINDOW_FIELDS.iter().filter_map(|names| fields.read_status(names, false));
        let read_buckets = |names: [FieldNames; 2]| {
            names.into_iter().filter_map(|names| fields.read_status(&names, true))
        };
        let requests = windows.chain(read_buckets(bucket_fields!("requests")));
        let is_refusal =
            matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
        Self {
            requests: find_tightest(requests.chain(fields.read_structured_status())),
            tokens: find_tightest(read_buckets(bucket_fields!("tokens"))),
            retry_after: is_refusal.then(|| fields.read_retry_delay()).flatten(),
        }
    }
}

fn find_tightest(statuses: impl Iterator<Item = ServerStatus>) -> Option<ServerStatus> {
    statuses.min_by_key(|status| (status.remaining, std::cmp::Reverse(status.reset_after)))
}

/// The first number of a value such as `100` or `100, 100;w=60`.
fn parse_number(text: &str) -> Option<f64> {
    let number: f64 = text.split([',', ';']).next()?.trim().parse().ok()?;
    (number.is_finite() && number >= 0.0).then_some(number)
}

fn check_delay(delay: Duration) -> Option<Duration> {
    (delay <= MAX_PLAUSIBLE_DELAY).then_some(delay.min(Duration::from_nanos(MAX_SERVER_DELAY)))
}

/// A server that rounds down says 0 in a window's last second.
fn convert_whole_seconds(seconds: u64) -> Option<Duration> {
    check_delay(Duration::from_secs(seconds.max(1)))
}

#[derive(Clone, Copy)]
struct Fields<'a>(&'a HeaderMap);

impl Fields<'_> {
    fn get_text(&self, name: &str) -> Option<&str> {
        let value = self.0.get(name).filter(|value| value.len() <= MAX_FIELD_LENGTH)?;
        Some(value.to_str().ok()?.trim().trim_matches('"'))
    }

    fn read_number(&self, name: &str) -> Option<f64> {
        parse_number(self.get_text(name)?)
    }

    /// The time until a number of seconds, a Unix time, a duration with units, or a date.
    fn read_delay(&self, name: &str) -> Option<Duration> {
        let text = self.get_text(name)?;
        let time = if let Some(number) = parse_number(text) {
            let seconds = if number >= MIN_UNIX_SECONDS * 1e3 { number / 1e3 } else { number };
            let duration = Duration::try_from_secs_f64(seconds).ok()?;
            if number < MIN_UNIX_SECONDS {
                return check_delay(duration);
            }
            UNIX_EPOCH.checked_add(duration)?
        } else if let Ok(duration) = text.to_ascii_lowercase().parse::<jiff::SignedDuration>() {
            return check_delay(duration.try_into().ok()?);
        } else if let Ok(timestamp) = text.parse::<jiff::Timestamp>() {
            UNIX_EPOCH.checked_add(timestamp.as_duration().try_into().ok()?)?
        } else {
            httpdate::parse_http_date(text).ok()?
        };
        // The local clock may be off.
        let date = self
            .get_text(header::DATE.as_str())
            .and_then(|date| httpdate::parse_http_date(date).ok());
        check_delay(time.duration_since(date.unwrap_or_else(SystemTime::now)).ok()?)
    }

    fn read_retry_delay(&self) -> Option<Duration> {
        let millis = self.read_number("retry-after-ms");
        let precise =
            millis.and_then(|millis| check_delay(Duration::try_from_secs_f64(millis / 1e3).ok()?));
        precise.or_else(|| self.read_delay(header::RETRY_AFTER.as_str()))
    }

    fn read_status(
        &self,
        [limit, remaining, reset]: &FieldNames,
        is_refilling: bool,
    ) -> Option<ServerStatus> {
        let remaining = self.read_number(remaining)? as u64;
        // Discord's is exact, and needs no clock.
        let exact =
            self.read_delay("x-ratelimit-reset-after").filter(|_| *reset == "x-ratelimit-reset");
        let reset_after = match exact.or_else(|| self.read_delay(reset))? {
            Duration::ZERO if exact.is_none() && !is_refilling => convert_whole_seconds(0)?,
            delay => delay,
        };
        let limit = self.read_number(limit).map_or(0, |limit| limit as u64);
        Some(ServerStatus { limit, remaining, reset_after, is_refilling })
    }

    /// Every line of a structured field, whose keys must be in lower case.
    fn join_lines(&self, name: &str) -> Option<String> {
        let lines = self.0.get_all(name).into_iter().filter_map(|line| line.to_str().ok());
        let text = lines.map(str::trim).collect::<Vec<_>>().join(",").to_ascii_lowercase();
        (1..=MAX_FIELD_LENGTH).contains(&text.len()).then_some(text)
    }

    /// `RateLimit: "api";r=42;t=18`, or in draft 7 `RateLimit: limit=100, remaining=42, reset=18`.
    fn read_structured_status(&self) -> Option<ServerStatus> {
        let text = self.join_lines("ratelimit")?;
        let to_count = |item: &BareItem| u64::try_from(i64::from(item.as_integer()?)).ok();
        let create_status = |limit: Option<u64>, remaining: Option<u64>, seconds: Option<u64>| {
            let reset_after = convert_whole_seconds(seconds?)?;
            Some(ServerStatus {
                limit: limit.unwrap_or(0),
                remaining: remaining?,
                reset_after,
                is_refilling: false,
            })
        };
        let Ok(list) = Parser::new(&text).parse::<sfv::List>() else {
            let dictionary = Parser::new(&text).parse::<sfv::Dictionary>().ok()?;
            let get_count = |key: &str| to_count(&as_item(dictionary.get(key)?)?.bare_item);
            return create_status(get_count("limit"), get_count("remaining"), get_count("reset"));
        };
        let policies = self
            .join_lines("ratelimit-policy")
            .and_then(|text| Parser::new(&text).parse::<sfv::List>().ok());
        let read_item = |item: &sfv::Item| {
            let policy = policies
                .iter()
                .flatten()
                .filter_map(as_item)
                .find(|policy| policy.bare_item == item.bare_item);
            let get_count = |item: &sfv::Item, key: &str| to_count(item.params.get(key)?);
            let unit = policy.and_then(|policy| policy.params.get("qu")?.as_string());
            if unit.is_some_and(|unit| !unit.as_str().starts_with("request")) {
                return None;
            }
            create_status(
                policy.and_then(|policy| get_count(policy, "q")),
                get_count(item, "r").or_else(|| get_count(item, "a")),
                get_count(item, "t").or_else(|| get_count(item, "w")),
            )
        };
        find_tightest(list.iter().filter_map(as_item).filter_map(read_item))
    }
}

fn as_item(entry: &ListEntry) -> Option<&sfv::Item> {
    if let ListEntry::Item(item) = entry { Some(item) } else { None }
}
