//! Estimates what other consumers take from a server's window, from how its counts fall.

use crate::algorithm::rescale_amount;

/// About this fraction of a server's limit is left to other consumers as a margin.
pub const MARGIN_DIVISOR: u64 = 20;

/// With fewer responses, a difference of counts may be chance.
const MIN_RESPONSE_COUNT: u64 = 16;

/// Other consumers count as taking at most this many permits for each of the store's.
const MAX_OTHER_RATIO: u64 = 3;

#[derive(Default)]
pub struct Consumers {
    /// The lowest and the highest count of the current window. The order of responses changes neither.
    range: Option<(u64, u64)>,
    /// Decaying sums of what the server's counts have fallen by, and of what the store has granted.
    consumed_permits: u64,
    own_permits: u64,
    response_count: u64,
    /// Whether a request has found a window empty, which the counts had not predicted.
    has_refusal: bool,
}

impl Consumers {
    pub fn record_charge(&mut self, permits: i128) {
        self.own_permits =
            (i128::from(self.own_permits) + permits).clamp(0, u64::MAX.into()) as u64;
    }

    /// `in_flight` permits have been granted, and no count shows them yet.
    pub fn start_window(&mut self, in_flight: u64) {
        let answered_permits = self.own_permits.saturating_sub(in_flight);
        if self.range.take().is_some_and(|(_, highest)| answered_permits / 4 > highest) {
            self.consumed_permits /= 2;
            self.own_permits -= answered_permits / 2;
        }
    }

    pub fn record_count(&mut self, remaining: u64) {
        let (lowest, highest) = self.range.unwrap_or((remaining, remaining));
        self.has_refusal |= remaining == 0 && self.range.is_some() && lowest == 0;
        let added = lowest.saturating_sub(remaining) + remaining.saturating_sub(highest);
        self.range = Some((lowest.min(remaining), highest.max(remaining)));
        self.consumed_permits = self.consumed_permits.saturating_add(added);
        self.response_count += 1;
    }

    /// What is safe to assume of `limit` at a reset. Others may have kept a bucket from filling.
    pub fn estimate_renewal(&self, limit: u64) -> u64 {
        if self.has_refusal { limit.div_ceil(2) } else { limit }
    }

    /// What they will take before `in_flight` permits reach the server, at their rate so far.
    pub fn estimate_permits(&self, in_flight: u64, limit: u64) -> u64 {
        let other_permits = self.consumed_permits.saturating_sub(self.own_permits);
        if self.response_count < MIN_RESPONSE_COUNT || other_permits == 0 && !self.has_refusal {
            return 0;
        }
        let other_permits = other_permits.min(self.own_permits.saturating_mul(MAX_OTHER_RATIO));
        let expected = rescale_amount(in_flight, self.own_permits, other_permits);
        // They come at random, so some more may.
        let max_margin = limit.max(self.range.map_or(0, |(_, highest)| highest)) / MARGIN_DIVISOR;
        expected.saturating_add(if self.has_refusal {
            max_margin
        } else {
            expected.clamp(max_margin / 2, max_margin)
        })
    }
}
