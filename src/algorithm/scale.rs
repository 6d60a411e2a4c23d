//! Converts between time and a position counted in fractions of a permit.

use super::HORIZON;
use crate::error::Checked;
use crate::outcome::NEVER;
use crate::rate::{Rate, compute_gcd};

/// The highest position. The top bit of the word is the retired flag.
pub(super) const LAST_POSITION: u64 = (1 << 63) - 2;

/// Positions advance by less than 16 a nanosecond.
const FRACTION_BITS: u32 = 60;

/// A number with 64 fractional bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct FixedPoint {
    pub whole: u64,
    pub fraction: u64,
}

impl FixedPoint {
    /// Rounds down, so that a product that should be whole is rounded back up to exactly that.
    pub const fn from_ratio(numerator: u64, denominator: u64) -> Self {
        let ratio = ((numerator as u128) << 64) / denominator as u128;
        Self { whole: (ratio >> 64) as u64, fraction: ratio as u64 }
    }

    /// The product, rounded up and saturating.
    #[inline]
    pub const fn multiply_by(self, count: u64) -> u64 {
        let fractions = (count as u128 * self.fraction as u128 + u64::MAX as u128) >> 64;
        count.saturating_mul(self.whole).saturating_add(fractions as u64)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Scale {
    /// Positions per permit.
    pub interval: u64,
    /// Positions per nanosecond, rounded up so that a whole period earns the whole count.
    pub speed: u64,
    pub nanos_per_position: FixedPoint,
    /// The last time that has a position with room for the burst after it.
    pub end: u64,
}

impl Scale {
    /// A scale with room for [`HORIZON`] plus `burst` permits.
    pub const fn new(rate: Rate, burst: u64) -> Checked<Self> {
        let (count, period) = (rate.count as u128, rate.period as u128);
        let permits = (HORIZON as u128 * count).div_ceil(period) + burst as u128 + 1;
        let finest = LAST_POSITION as u128 / permits;
        // Where it fits, use the scale on which a nanosecond is a whole number too.
        let exact = period / compute_gcd(count, period);
        let interval = if exact <= finest { exact } else { finest };
        if interval * count * 1_000_000 < period {
            return Err("the burst is too large to be counted at this rate");
        }
        let (whole, rest) = (interval * count / period, interval * count % period);
        let speed = ((whole << FRACTION_BITS) + (rest << FRACTION_BITS).div_ceil(period)) as u64;
        let range = (LAST_POSITION - 1) as u128 - burst as u128 * interval;
        let end = (range << FRACTION_BITS) / speed as u128;
        Ok(Self {
            interval: interval as u64,
            speed,
            nanos_per_position: FixedPoint::from_ratio(1 << FRACTION_BITS, speed),
            end: if end < 1 << 63 { end as u64 } else { 1 << 63 },
        })
    }

    /// The position at `time`, which must not be past the end.
    #[inline(always)]
    pub const fn get_position(&self, time: u64) -> u64 {
        ((time as u128 * self.speed as u128) >> FRACTION_BITS) as u64
    }

    /// The first time at which `position` is reached.
    #[inline]
    pub fn get_time(&self, position: u64) -> u64 {
        // Multiplying spares refusals a division, and falls short by one at most.
        let estimate = self.nanos_per_position.multiply_by(position);
        if estimate > self.end {
            return NEVER;
        }
        let time = estimate + u64::from(self.get_position(estimate) < position);
        if time > self.end { NEVER } else { time }
    }
}
