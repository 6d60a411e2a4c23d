//! What a server has said is left of its own limit, which holds beside the policy until its reset.
//!
//! While a store *follows* a server, its decisions take the general path, under this state's lock.
//! Each advances the settlement sequence, so a grant's number orders it among the others, and a log
//! has the permits of those that no status has covered yet.

mod allowance;
mod log;

use allowance::Allowance;
use log::GrantLog;

use crate::algorithm::{QuotaStatus, rescale_amount};
use crate::outcome::{ServerStatus, to_nanos};
use crate::rate::SECOND;

/// A server's reset or pause counts as at most this far away. The next response renews it.
pub const MAX_SERVER_DELAY: u64 = 86_400 * SECOND;

/// How long a store keeps counting its grants after its last status or reset.
pub const FOLLOW_DURATION: u64 = 60 * SECOND;

/// Servers round their reset times up by as much.
const RESET_RESOLUTION: u64 = SECOND;

/// At most this fraction of the limit is left to other consumers as a margin.
const MARGIN_DIVISOR: u64 = 20;

/// With fewer statuses, a difference of counts may be chance and not another consumer.
const MIN_STATUS_COUNT: u64 = 16;

/// Other consumers count as taking at most this many permits for each of the store's.
const MAX_OTHER_RATIO: u64 = 3;

#[derive(Default)]
pub struct ServerLimit {
    /// The store stops following at this time.
    pub expires_at: u64,
    allowance: Allowance,
    log: GrantLog,
    /// Grants with a lower number precede the log.
    first_sequence: u64,
    /// The number of the last status's grant, and that status's remaining count.
    last_status: Option<(u64, u64)>,
    /// Whether requests have been seen to reach the server out of order.
    has_overtaking: bool,
    /// Decaying sums of what the server's count has fallen by, and of the store's own part in that.
    consumed_permits: u64,
    own_permits: u64,
    status_count: u64,
    /// The last status's grant, if it precedes the log.
    pub unlogged_grant: Option<crate::Grant>,
}

impl ServerLimit {
    pub fn is_following(&self, now: u64) -> bool {
        now < self.expires_at
    }

    /// Later grants have at least `first_sequence`.
    pub fn start_following(&mut self, first_sequence: u64) {
        *self = Self { first_sequence, ..Self::default() };
    }

    pub fn is_logged(&self, sequence: u64) -> bool {
        sequence >= self.first_sequence
    }

    /// When the server can serve `permits`. Waiters do not all proceed at its reset.
    pub fn get_ready_time(&self, permits: u64, is_waiter: bool, now: u64) -> u64 {
        let Allowance { reset_at, renewed_permits, renewal_end, .. } = self.allowance;
        let ready_at = self.allowance.get_ready_time(permits);
        let is_renewed = ready_at.max(now) >= reset_at;
        match is_waiter && is_renewed && renewed_permits < permits.into() {
            true => ready_at.max(renewal_end),
            false => ready_at,
        }
    }

    pub fn restrict_status(&self, status: QuotaStatus) -> QuotaStatus {
        if status.now >= self.allowance.reset_at {
            return status;
        }
        let remaining = status.remaining.min(self.allowance.get_remaining(status.now));
        QuotaStatus { remaining, reset_at: status.reset_at.max(self.allowance.reset_at), ..status }
    }

    pub fn record_grant(&mut self, sequence: u64, permits: u64, due: u64) {
        self.log.record_grant(sequence, permits, due);
        self.allowance.add_charge(permits.into(), due);
        self.expires_at =
            self.expires_at.max(self.allowance.reset_at.saturating_add(FOLLOW_DURATION));
    }

    /// Changes a grant's permits, unless a status has covered it. Returns whether it did.
    pub fn record_settlement(&mut self, sequence: u64, change: i128, due: u64) -> bool {
        let is_covered = self.last_status.is_some_and(|(last, _)| sequence <= last);
        let change = if is_covered { 0 } else { self.log.change_permits(sequence, change) };
        self.allowance.add_charge(change, due);
        change != 0
    }

    pub fn record_charge(&mut self, permits: u64, now: u64) {
        self.allowance.add_charge(permits.into(), now);
    }

    /// Applies the status for the grant with this number, unless a later grant's has been applied.
    /// `later_permits` were granted after it, if it precedes the log.
    pub fn apply_status(
        &mut self,
        sequence: u64,
        later_permits: u64,
        status: ServerStatus,
        now: u64,
    ) {
        let ServerStatus { limit, remaining, is_refilling, .. } = status;
        if self.last_status.is_some_and(|(last, _)| self.is_logged(last) && last > sequence) {
            return self.record_older_response(sequence, remaining, now);
        }
        let covered_permits =
            self.log.count_permits(self.last_status.map_or(0, |last| last.0), sequence);
        self.log.record_response(sequence, remaining);
        self.log.drop_early_grants(sequence, now);
        let later_permits = self.log.count_permits(sequence, u64::MAX).max(later_permits);
        let reset_after = to_nanos(status.reset_after).min(MAX_SERVER_DELAY);
        let mut reset_at = now.saturating_add(reset_after);
        let previous = self.last_status.replace((sequence, remaining));
        let last_reset_at = self.allowance.reset_at;
        if let Some((last_sequence, last_remaining)) = previous
            && !is_refilling
            && now < last_reset_at
            // Responses that overtake each other differ by the requests in flight.
            && remaining <= last_remaining.saturating_add(self.log.count_permits(0, u64::MAX).max(later_permits))
        {
            if reset_at < last_reset_at + RESET_RESOLUTION {
                reset_at = reset_at.min(last_reset_at);
            }
            if self.is_logged(last_sequence) {
                self.record_consumption(last_remaining, remaining, covered_permits, limit);
            }
        }
        let later_permits = later_permits.saturating_add(self.count_overtaken());
        let refill = Some((limit.saturating_sub(remaining), reset_after))
            .filter(|(permits, duration)| is_refilling && *permits > 0 && *duration > 0);
        let margin = match refill {
            Some(_) => limit / MARGIN_DIVISOR,
            None => self.estimate_other_permits(later_permits, limit),
        };
        self.allowance = Allowance {
            permits: i128::from(remaining) - i128::from(margin),
            updated_at: now,
            reset_at,
            refill,
            renewed_permits: limit.into(),
            renewal_end: 0,
        };
        if reset_at > now {
            self.allowance.add_charge(later_permits.into(), now);
        }
        let reset_at = self.allowance.reset_at;
        if limit > 0 {
            self.allowance.renewal_end = reset_at + reset_after.clamp(SECOND, FOLLOW_DURATION);
        }
        self.expires_at = reset_at.saturating_add(FOLLOW_DURATION);
    }

    fn count_overtaken(&self) -> u64 {
        let last_status = self.last_status.filter(|_| self.has_overtaking);
        last_status.map_or(0, |(sequence, remaining)| self.log.count_overtaken(sequence, remaining))
    }

    /// Its figure is out of date, but shows whether the last status had counted its request.
    fn record_older_response(&mut self, sequence: u64, remaining: u64, now: u64) {
        let previous = self.count_overtaken();
        let shortfall = self.last_status.map_or(0, |(_, last)| last.saturating_sub(remaining));
        // More than the requests in flight could have taken is from an earlier window.
        self.has_overtaking |= (1..=self.log.count_permits(0, u64::MAX)).contains(&shortfall);
        self.log.record_response(sequence, remaining);
        if now < self.allowance.reset_at {
            self.allowance
                .add_charge(i128::from(self.count_overtaken()) - i128::from(previous), now);
        }
    }

    fn record_consumption(&mut self, previous: u64, remaining: u64, own_permits: u64, limit: u64) {
        self.consumed_permits =
            self.consumed_permits.saturating_add(previous).saturating_sub(remaining);
        self.own_permits = self.own_permits.saturating_add(own_permits);
        self.status_count += 1;
        if self.consumed_permits.max(self.own_permits) / 2 > limit.max(previous) {
            (self.consumed_permits, self.own_permits) =
                (self.consumed_permits / 2, self.own_permits / 2);
        }
    }

    /// What other consumers will take before `later_permits` reach the server, at their rate so far.
    fn estimate_other_permits(&self, later_permits: u64, limit: u64) -> u64 {
        let other_permits = self.consumed_permits.saturating_sub(self.own_permits);
        let other_permits = other_permits.min(self.own_permits.saturating_mul(MAX_OTHER_RATIO));
        let expected = rescale_amount(later_permits, self.own_permits, other_permits);
        let is_shared = self.status_count >= MIN_STATUS_COUNT
            && other_permits > self.own_permits / MARGIN_DIVISOR;
        // They come at random, so some more may.
        let min_margin = if is_shared { limit / MARGIN_DIVISOR / 2 } else { 0 };
        expected.saturating_add(expected.clamp(min_margin, limit / MARGIN_DIVISOR))
    }

    #[cfg(feature = "keyed")]
    pub fn get_heap_bytes(&self) -> usize {
        self.log.get_heap_bytes()
    }
}
