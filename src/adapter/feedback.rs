//! Reads what a server reports of its rate limits, in each dialect of response fields.

use std::cmp::Reverse;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use http::{HeaderMap, StatusCode, header};
use sfv::{BareItem, ListEntry, Parser};

use crate::outcome::ServerStatus;
use crate::store::MAX_SERVER_DELAY;

/// A longer delay is a mistake, such as a timestamp in another unit.
const MAX_PLAUSIBLE_DELAY: Duration = Duration::from_secs(366 * 86_400);

/// A number of seconds from here on is a Unix time, and from a thousand times this in milliseconds.
const MIN_UNIX_SECONDS: f64 = 1e9;

/// A longer line is ignored, and so are a field's further lines and values.
const MAX_FIELD_LENGTH: usize = 4_096;
const MAX_VALUE_COUNT: usize = 32;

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
        let windows = WINDOW_FIELDS.iter().flat_map(|names| fields.read_statuses(*names, false));
        let read_buckets = |names: [FieldNames; 2]| {
            names.into_iter().flat_map(|names| fields.read_statuses(names, true))
        };
        let requests = windows.chain(read_buckets(bucket_fields!("requests")));
        let is_refusal =
            matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
        Self {
            requests: find_tightest(requests.chain(fields.read_structured_statuses())),
            tokens: find_tightest(read_buckets(bucket_fields!("tokens"))),
            retry_after: is_refusal.then(|| fields.read_retry_delay()).flatten(),
        }
    }
}

/// The status with the fewest left. After its reset it has no more than another window has left.
fn find_tightest(statuses: impl Iterator<Item = ServerStatus>) -> Option<ServerStatus> {
    let statuses: Vec<_> = statuses.collect();
    let mut tightest =
        *statuses.iter().min_by_key(|status| (status.remaining, Reverse(status.reset_after)))?;
    let longer = statuses.iter().filter(|other| other.reset_after > tightest.reset_after);
    if let Some(remaining) = longer.map(|other| other.remaining).min()
        && !tightest.is_refilling
        && !(1..remaining).contains(&tightest.limit)
    {
        tightest.limit = remaining;
    }
    Some(tightest)
}

/// A number such as `100`, `1,000` or `100;w=60`.
fn parse_number(text: &str) -> Option<f64> {
    let number: f64 = text.split(';').next()?.trim().replace(',', "").parse().ok()?;
    (number.is_finite() && number >= 0.0).then_some(number)
}

/// The values of a line, which is a list unless its commas belong to a date or separate thousands.
fn split_line(line: &str) -> impl Iterator<Item = &str> {
    let is_thousands =
        |group: &str| group.len() == 3 && group.bytes().all(|byte| byte.is_ascii_digit());
    let is_single = line.contains(':') || line.split(',').skip(1).all(is_thousands);
    line.split(move |symbol| symbol == ',' && !is_single)
        .map(|value| value.trim().trim_matches('"'))
}

fn parse_date(text: &str) -> Option<SystemTime> {
    let parse_timestamp = || {
        let parse_loosely = || {
            jiff::fmt::rfc2822::DateTimeParser::new()
                .parse_timestamp(text.to_ascii_uppercase().replace("UTC", "GMT"))
        };
        let timestamp = text.parse::<jiff::Timestamp>().or_else(|_| parse_loosely()).ok()?;
        UNIX_EPOCH.checked_add(timestamp.as_duration().try_into().ok()?)
    };
    httpdate::parse_http_date(text).ok().or_else(parse_timestamp)
}

fn check_delay(delay: Duration) -> Option<Duration> {
    (delay <= MAX_PLAUSIBLE_DELAY).then_some(delay.min(Duration::from_nanos(MAX_SERVER_DELAY)))
}

/// A server that rounds down says 0 in a window's last second.
fn round_up_zero(delay: Duration) -> Duration {
    if delay.is_zero() { Duration::from_secs(1) } else { delay }
}

#[derive(Clone, Copy)]
struct Fields<'a>(&'a HeaderMap);

impl<'a> Fields<'a> {
    fn iter_lines(self, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        let lines = self.0.get_all(name).into_iter().take(MAX_VALUE_COUNT);
        lines
            .filter(|line| line.len() <= MAX_FIELD_LENGTH)
            .filter_map(|line| Some(line.to_str().ok()?.trim()))
    }

    fn iter_values(self, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        self.iter_lines(name).flat_map(split_line).take(MAX_VALUE_COUNT)
    }

    /// The time until a number of seconds, a Unix time, a duration with units, or a date.
    fn parse_delay(self, text: &str) -> Option<Duration> {
        let time = if let Some(number) = parse_number(text) {
            let seconds = if number >= MIN_UNIX_SECONDS * 1e3 { number / 1e3 } else { number };
            let duration = Duration::try_from_secs_f64(seconds).ok()?;
            if number < MIN_UNIX_SECONDS {
                return check_delay(duration);
            }
            UNIX_EPOCH.checked_add(duration)?
        } else if text.contains(':') {
            parse_date(text)?
        } else {
            return check_delay(
                text.to_ascii_lowercase().parse::<jiff::SignedDuration>().ok()?.try_into().ok()?,
            );
        };
        // The local clock may be off.
        let date = self.iter_lines(header::DATE.as_str()).find_map(parse_date);
        check_delay(time.duration_since(date.unwrap_or_else(SystemTime::now)).ok()?)
    }

    fn read_retry_delay(self) -> Option<Duration> {
        let parse_millis =
            |text| check_delay(Duration::try_from_secs_f64(parse_number(text)? / 1e3).ok()?);
        let delays = self
            .iter_values(header::RETRY_AFTER.as_str())
            .filter_map(|text| self.parse_delay(text));
        self.iter_values("retry-after-ms").filter_map(parse_millis).max().or_else(|| delays.max())
    }

    /// Fields that list several limits have them in one order, or share their last value.
    fn read_statuses(
        self,
        [limit, remaining, reset]: FieldNames,
        is_refilling: bool,
    ) -> impl Iterator<Item = ServerStatus> + use<'a> {
        let read_status = move |(index, text): (usize, &str)| {
            let get_value = |name| self.iter_values(name).take(index + 1).last();
            // Discord's is exact, and needs no clock.
            let exact =
                get_value("x-ratelimit-reset-after").filter(|_| reset == "x-ratelimit-reset");
            let reset_after = match exact.and_then(|text| self.parse_delay(text)) {
                Some(delay) => delay,
                None if is_refilling => self.parse_delay(get_value(reset)?)?,
                None => round_up_zero(self.parse_delay(get_value(reset)?)?),
            };
            let limit = get_value(limit).and_then(parse_number).map_or(0, |limit| limit as u64);
            Some(ServerStatus {
                limit,
                remaining: parse_number(text)? as u64,
                reset_after,
                is_refilling,
            })
        };
        self.iter_values(remaining).enumerate().filter_map(read_status)
    }

    /// The items of a structured field, after what its strict syntax would refuse has been removed.
    /// Draft 7's `limit=100, remaining=42, reset=18` becomes the parameters of one.
    fn read_items(self, name: &str) -> Vec<sfv::Item> {
        let parse_line = |line: &str| {
            let line = line.to_ascii_lowercase().replace([' ', '\t'], "");
            let line = line.trim_end_matches([';', ',']);
            let is_dictionary = line
                .split([';', ','])
                .next()
                .is_some_and(|first| first.contains('=') && !first.starts_with('"'));
            let line = if is_dictionary {
                format!("a;{}", line.replace(',', ";"))
            } else {
                line.to_owned()
            };
            Parser::new(&line).parse::<sfv::List>().unwrap_or_default()
        };
        let to_item = |entry| if let ListEntry::Item(item) = entry { Some(item) } else { None };
        self.iter_lines(name)
            .flat_map(parse_line)
            .filter_map(to_item)
            .take(MAX_VALUE_COUNT)
            .collect()
    }

    /// `RateLimit: "api";r=42;t=18`, with the size from `RateLimit-Policy`.
    fn read_structured_statuses(self) -> impl Iterator<Item = ServerStatus> + use<> {
        let policies = self.read_items("ratelimit-policy");
        let read_status = move |item: sfv::Item| {
            let policy = policies.iter().find(|policy| policy.bare_item == item.bare_item);
            let unit = policy.and_then(|policy| policy.params.get("qu")?.as_string());
            if unit.is_some_and(|unit| !unit.as_str().starts_with("request")) {
                return None;
            }
            let limit = policy.and_then(|policy| read_parameter(policy, &["q"]));
            let reset_after =
                Duration::try_from_secs_f64(read_parameter(&item, &["t", "w", "reset"])?);
            Some(ServerStatus {
                limit: limit
                    .or_else(|| read_parameter(&item, &["limit"]))
                    .map_or(0, |limit| limit as u64),
                remaining: read_parameter(&item, &["r", "a", "remaining"])? as u64,
                reset_after: round_up_zero(check_delay(reset_after.ok()?)?),
                is_refilling: false,
            })
        };
        self.read_items("ratelimit").into_iter().filter_map(read_status)
    }
}

/// The number under the first of `keys` that the item has, unless it is negative.
fn read_parameter(item: &sfv::Item, keys: &[&str]) -> Option<f64> {
    let number = match keys.iter().find_map(|key| item.params.get(*key))? {
        BareItem::Integer(integer) => i64::from(*integer) as f64,
        value => value.as_decimal()?.into(),
    };
    (number >= 0.0).then_some(number)
}
