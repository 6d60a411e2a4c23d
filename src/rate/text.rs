//! Rates and durations as people type them.

use super::{SECOND, YEAR, compute_gcd};
use crate::error::Checked;

const MAX_INPUT_BYTES: usize = 256;
const TOO_LARGE: &str = "a number is too large";
const NO_UNIT: &str = "the time unit is missing";

/// Largest first. The first spelling is the one that is printed.
const UNITS: [(u64, &[&str]); 9] = [
    (YEAR, &["y", "yr", "yrs", "year", "years"]),
    (7 * 86_400 * SECOND, &["w", "wk", "wks", "week", "weeks"]),
    (86_400 * SECOND, &["d", "day", "days"]),
    (3_600 * SECOND, &["h", "hr", "hrs", "hour", "hours"]),
    (60 * SECOND, &["m", "min", "mins", "minute", "minutes"]),
    (SECOND, &["s", "sec", "secs", "second", "seconds"]),
    (1_000_000, &["ms", "msec", "msecs", "milli", "millis", "millisecond", "milliseconds"]),
    (1_000, &["us", "µs", "μs", "usec", "usecs", "micros", "microsecond", "microseconds"]),
    (1, &["ns", "nsec", "nsecs", "nanos", "nanosecond", "nanoseconds"]),
];

/// Spellings of a byte. A prefix before them is decimal, or binary with an `i`.
const BYTE_UNITS: [&str; 3] = ["b", "byte", "bytes"];
const SIZE_PREFIXES: [(&str, &str, &str); 4] =
    [("k", "kilo", "kibi"), ("m", "mega", "mebi"), ("g", "giga", "gibi"), ("t", "tera", "tebi")];

const PER: [&str; 6] = ["per", "every", "each", "in", "an", "a"];

/// What may not be counted, since ignoring the word would misread the count.
const MAGNITUDES: [&str; 10] =
    ["m", "g", "t", "e", "x", "hundred", "thousand", "million", "billion", "dozen"];

/// The count and the period in nanoseconds. A fractional count stretches the period.
pub(crate) fn parse_rate(input: &str) -> Checked<(u64, u64)> {
    let lowercase = to_lowercase(input)?;
    check_single_rate(&lowercase)?;
    let mut text = Scanner(&lowercase);
    let mut count = text.parse_number()?.ok_or("it must start with a count")?;
    count.numerator *= text.parse_multiplier()?;
    let period = if text.skip_word(&["rps", "qps", "tps", "hz"]) {
        SECOND
    } else if text.skip_word(&["rpm", "qpm", "tpm"]) {
        60 * SECOND
    } else {
        text.skip_counted_noun()?;
        if text.is_at_end() {
            return Err("the period is missing");
        }
        if !(text.skip_symbol('/') || text.skip_symbol('-') || text.skip_word(&PER)) {
            return Err("the count must be followed by \"/\" or \"per\"");
        }
        text.parse_duration()?
    };
    if !text.is_at_end() {
        return Err("there is text after the period");
    }
    let common = compute_gcd(count.numerator, count.denominator);
    let (numerator, denominator) = (count.numerator / common, count.denominator / common);
    if denominator <= 1_000 {
        return Ok((narrow_number(numerator)?, narrow_number(u128::from(period) * denominator)?));
    }
    // A printed float. Keep the count whole and the period short, and round within 0.5 ppm.
    let period = u128::from(period) * denominator;
    let count = (numerator / denominator).max((numerator * 1_000_000).div_ceil(period.max(1)));
    Ok((
        narrow_number(count)?,
        narrow_number(
            (period / numerator * count) + (period % numerator * count).div_ceil(numerator),
        )?,
    ))
}

/// Names the forms of other libraries that hold more than a rate.
fn check_single_rate(text: &str) -> Checked<()> {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    match text.split_once([',', ';']).map(|(first, rest)| (first.trim(), rest.trim())) {
        Some((first, rest)) if is_number(first) && is_number(rest) => Err(
            "two numbers with a comma between them have no time unit; for 60 in 1 minute, write 60/1m",
        ),
        Some((first, _)) if first.ends_with(char::is_alphabetic) => Err(
            "it lists several rates; give each one separately, as a tuple of policies or a list in the config",
        ),
        _ => Ok(()),
    }
}

/// Nanoseconds, from text such as `500ms` or `1m 30s`.
#[cfg(feature = "serde")]
pub(crate) fn parse_duration(input: &str) -> Checked<u64> {
    let input = to_lowercase(input)?;
    match input.trim() {
        "0" => Ok(0),
        text => Scanner(text).parse_duration(),
    }
}

pub(crate) fn to_largest_unit(nanos: u64) -> (u64, &'static str) {
    let (size, names) =
        UNITS.iter().find(|(size, _)| nanos.is_multiple_of(*size)).unwrap_or(&UNITS[8]);
    (nanos / size, names[0])
}

/// As much of the input as an error message should repeat.
pub(crate) fn get_excerpt(input: &str) -> &str {
    input.char_indices().nth(64).map_or(input, |(end, _)| &input[..end])
}

fn to_lowercase(input: &str) -> Checked<alloc::string::String> {
    if input.len() > MAX_INPUT_BYTES {
        return Err("the text is longer than 256 bytes");
    }
    Ok(input.to_lowercase())
}

fn narrow_number(number: u128) -> Checked<u64> {
    u64::try_from(number).map_err(|_| TOO_LARGE)
}

struct Fraction {
    numerator: u128,
    denominator: u128,
}

/// The text that is still to be read. Spaces before a token are skipped.
struct Scanner<'a>(&'a str);

impl<'a> Scanner<'a> {
    fn is_at_end(&self) -> bool {
        self.0.trim_start().is_empty()
    }

    fn skip_symbol(&mut self, symbol: char) -> bool {
        self.0.trim_start().strip_prefix(symbol).map(|rest| self.0 = rest).is_some()
    }

    fn take_while(&mut self, predicate: impl Fn(char) -> bool) -> &'a str {
        let text = self.0.trim_start();
        let (token, rest) = text.split_at(text.find(|c| !predicate(c)).unwrap_or(text.len()));
        self.0 = rest;
        token
    }

    fn skip_word(&mut self, words: &[&str]) -> bool {
        let mut ahead = Scanner(self.0);
        let found = words.contains(&ahead.take_while(char::is_alphabetic));
        if found {
            *self = ahead;
        }
        found
    }

    /// Reads `k`, or a unit of bytes such as `MiB` or `kbytes`.
    fn parse_multiplier(&mut self) -> Checked<u128> {
        let mut rest = Scanner(self.0);
        let word = rest.take_while(char::is_alphabetic);
        if word.ends_with("bps")
            || ["bit", "bits"]
                .iter()
                .any(|unit| word.strip_suffix(unit).is_some_and(|prefix| prefix.len() <= 4))
        {
            return Err("permits count bytes, not bits; divide by 8 and write a unit such as MB/s");
        }
        let prefix = BYTE_UNITS.iter().find_map(|unit| word.strip_suffix(unit));
        let multiplier =
            SIZE_PREFIXES.iter().zip(1..).find_map(|((letter, decimal, binary), power)| {
                let prefix = prefix.or((word == "k").then_some(word))?;
                if prefix == *letter || prefix == *decimal {
                    Some(1_000u128.pow(power))
                } else {
                    (prefix == *binary || prefix.strip_suffix('i') == Some(letter))
                        .then(|| 1_024u128.pow(power))
                }
            });
        Ok(multiplier.inspect(|_| *self = rest).unwrap_or(1))
    }

    /// Skips what is counted, such as `r` or `login attempts`.
    fn skip_counted_noun(&mut self) -> Checked<()> {
        loop {
            let mut rest = Scanner(self.0);
            match rest.take_while(char::is_alphabetic) {
                word if word.is_empty() || PER.contains(&word) => return Ok(()),
                word if MAGNITUDES.contains(&word.strip_suffix('s').unwrap_or(word))
                    || word.ends_with('b') && word.len() == 2 =>
                {
                    return Err(
                        "the count has a multiplier that is not known; write its digits, as in 2_000_000",
                    );
                }
                _ => *self = rest,
            }
        }
    }

    fn parse_number(&mut self) -> Checked<Option<Fraction>> {
        if self.skip_symbol('-') {
            return Err("a number is negative");
        }
        let token =
            self.take_while(|c| c.is_ascii_digit() || "._,".contains(c) || c.is_whitespace());
        if token.contains(',') {
            return Err("a comma can mark thousands or a fraction, so write 1000, 1_000 or 1.5");
        }
        if !token.contains(|c: char| c.is_ascii_digit()) {
            return if token.is_empty() { Ok(None) } else { Err("a number has no digits") };
        }
        let (whole, decimals) = token.trim_end().split_once('.').unwrap_or((token, ""));
        if whole.split_whitespace().skip(1).any(|group| group.len() != 3)
            || decimals.contains(|c: char| c == '.' || c.is_whitespace())
        {
            return Err("a number is broken up by spaces or points");
        }
        if decimals.len() == 3 && (1..=3).contains(&whole.len()) && !whole.starts_with('0') {
            return Err(
                "a point before three digits can mark thousands or a fraction, so write 1500 or 1.5",
            );
        }
        // Later decimals are below the resolution, and would overflow.
        let decimals = &decimals
            [..decimals.len().min(19usize.saturating_sub(whole.trim_start_matches('0').len()))];
        let mut digits = whole.bytes().chain(decimals.bytes()).filter(u8::is_ascii_digit);
        let numerator = digits
            .try_fold(0u64, |sum, digit| sum.checked_mul(10)?.checked_add(u64::from(digit - b'0')))
            .ok_or(TOO_LARGE)?;
        let decimal_count = decimals.bytes().filter(u8::is_ascii_digit).count() as u32;
        let denominator =
            10u64.checked_pow(decimal_count).ok_or("a number has too many decimals")?;
        Ok(Some(Fraction { numerator: numerator.into(), denominator: denominator.into() }))
    }

    /// Reads to the end: `s`, `10m` or `1h 30m`.
    fn parse_duration(&mut self) -> Checked<u64> {
        let first = self.parse_number()?.unwrap_or(Fraction { numerator: 1, denominator: 1 });
        let mut total = self.apply_unit(first)?;
        while !self.is_at_end() {
            let amount = self.parse_number()?.ok_or("there is text after the time unit")?;
            total = total.checked_add(self.apply_unit(amount)?).ok_or(TOO_LARGE)?;
        }
        Ok(total)
    }

    fn apply_unit(&mut self, amount: Fraction) -> Checked<u64> {
        let name = self.take_while(char::is_alphabetic);
        let Some((size, _)) = UNITS.iter().find(|(_, names)| names.contains(&name)) else {
            return Err(match name {
                "" => NO_UNIT,
                "mo" | "month" | "months" => {
                    "months differ in length, so give days, as in 30d; only a fixed window counts a calendar month"
                }
                _ => "the time unit is none of ns, us, ms, s, m, h, d, w and y",
            });
        };
        let scaled = amount.numerator * u128::from(*size);
        if !scaled.is_multiple_of(amount.denominator) {
            return Err("the time is not a whole number of nanoseconds");
        }
        narrow_number(scaled / amount.denominator)
    }
}

/// A name without its letter case, spaces, hyphens and underscores.
#[cfg(feature = "serde")]
pub(crate) fn normalize_choice(text: &str) -> alloc::string::String {
    text.chars()
        .filter(|c| !c.is_whitespace() && !"-_".contains(*c))
        .flat_map(char::to_lowercase)
        .collect()
}
