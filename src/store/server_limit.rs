//! What a server has said is left of its own limit, which holds beside the policy until its reset.
//!
//! While a store *follows* a server, its decisions take the general path, under this state's lock.
//! Each advances the settlement sequence, so a grant's number orders it among the others, and a log
//! has the permits of those that no status has covered yet.

mod allowance;
mod consumers;
mod log;

use allowance::Allowance;
use consumers::{Consumers, MARGIN_DIVISOR};
use log::GrantLog;

use crate::algorithm::QuotaStatus;
use crate::outcome::{Grant, ServerStatus, to_nanos};
use crate::rate::SECOND;

/// A server's reset or pause counts as at most this far away. The next response renews it.
pub const MAX_SERVER_DELAY: u64 = 86_400 * SECOND;

/// How long a store keeps counting its grants after its last status or reset.
pub const FOLLOW_DURATION: u64 = 60 * SECOND;

/// Servers round their reset times up by as much.
const RESET_RESOLUTION: u64 = SECOND;

#[derive(Default)]
pub struct ServerLimit {
    /// When an adapter last started a request, or a status last arrived.
    pub last_used_at: Option<u64>,
    allowance: Allowance,
    log: GrantLog,
    consumers: Consumers,
    /// Grants with a lower number precede the log.
    first_sequence: u64,
    /// The last status that was applied, and its grant's number.
    last_status: Option<(u64, ServerStatus)>,
    /// Whether requests have been seen to reach the server out of order.
    has_overtaking: bool,
    /// The last status's grant if it precedes the log, and the permits between the two.
    unlogged: Option<(Grant, u64)>,
}

impl ServerLimit {
    /// When the store stops following.
    pub fn get_expiry(&self) -> u64 {
        self.last_used_at
            .map_or(0, |time| time.max(self.allowance.reset_at).saturating_add(FOLLOW_DURATION))
    }

    pub fn is_following(&self, now: u64) -> bool {
        now < self.get_expiry()
    }

    /// Later grants have at least `first_sequence`.
    pub fn start_following(&mut self, first_sequence: u64) {
        *self = Self { first_sequence, ..Self::default() };
    }

    pub fn is_logged(&self, sequence: u64) -> bool {
        sequence >= self.first_sequence
    }

    /// When the server can serve `permits`. Queued waiters do not all proceed at its reset.
    pub fn get_ready_time(&self, permits: u64, is_queued: bool, now: u64) -> u64 {
        let Allowance { reset_at, renewed_permits, renewal_end, .. } = self.allowance;
        let ready_at = self.allowance.get_ready_time(permits);
        let is_renewed = ready_at.max(now) >= reset_at;
        match is_queued && is_renewed && renewed_permits < permits.into() {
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
        self.consumers.record_charge(permits.into());
        self.allowance.add_charge(permits.into(), due);
    }

    /// Changes the permits of the grant with this number, unless a status has covered it. Returns
    /// whether it did.
    pub fn record_settlement(
        &mut self,
        sequence: u64,
        grant: &Grant,
        change: i128,
        due: u64,
    ) -> bool {
        let is_logged = self.is_logged(sequence);
        let is_covered = self.last_status.is_some_and(|(last, _)| sequence <= last);
        let change = match &mut self.unlogged {
            Some((last, permits)) if !is_logged && last != grant && last.due <= grant.due => {
                let change = change.max(-i128::from(*permits));
                *permits = permits.saturating_add_signed(change.min(0) as i64);
                change
            }
            _ if is_covered => 0,
            _ => self.log.change_permits(sequence, change),
        };
        self.consumers.record_charge(change);
        self.allowance.add_charge(change, due);
        change != 0
    }

    pub fn get_unlogged_grant(&self) -> Option<&Grant> {
        self.unlogged.as_ref().map(|(grant, _)| grant)
    }

    /// Applies the status for the grant with this number, unless a later grant's has been applied.
    /// `unlogged` has the grant if it precedes the log, with all the permits after it.
    pub fn apply_status(
        &mut self,
        sequence: u64,
        granted_permits: u64,
        unlogged: Option<(&Grant, u64)>,
        status: ServerStatus,
        now: u64,
    ) {
        let ServerStatus { limit, remaining, is_refilling, .. } = status;
        if self.last_status.is_some_and(|(last, _)| self.is_logged(last) && last > sequence) {
            return self.record_older_response(sequence, remaining, now);
        }
        self.log.record_response(sequence, remaining);
        self.log.drop_early_grants(sequence, now);
        let unlogged_permits =
            unlogged.map_or(0, |(_, permits)| permits.saturating_sub(self.log.count_permits()));
        self.unlogged = unlogged.map(|(grant, _)| (grant.duplicate(), unlogged_permits));

        let reset_after = to_nanos(status.reset_after).min(MAX_SERVER_DELAY);
        let mut reset_at = now.saturating_add(reset_after);
        // Responses that overtake each other differ by the requests in flight.
        let max_rise = self.log.count_permits().saturating_add(unlogged_permits);
        let is_same_window =
            self.last_status.replace((sequence, status)).is_some_and(|(_, last)| {
                !is_refilling
                    && now < self.allowance.reset_at
                    && remaining <= last.remaining.saturating_add(max_rise)
            });
        if !is_same_window {
            self.consumers.start_window(self.log.count_unanswered());
        } else if reset_at < self.allowance.reset_at.saturating_add(RESET_RESOLUTION) {
            reset_at = reset_at.min(self.allowance.reset_at);
        }
        self.consumers.record_count(remaining);

        let refill = Some((limit.saturating_sub(remaining), reset_after))
            .filter(|(permits, duration)| is_refilling && *permits > 0 && *duration > 0);
        // A margin that is less than one of the others' requests does not help, and theirs may cost as much.
        let request_margin = granted_permits.min(limit / (MARGIN_DIVISOR / 2));
        let margin = refill.map_or(0, |_| {
            request_margin.max(limit.saturating_add(MARGIN_DIVISOR / 2) / MARGIN_DIVISOR)
        });
        self.allowance = Allowance {
            permits: i128::from(remaining) - i128::from(margin),
            updated_at: now,
            reset_at,
            refill,
            renewed_permits: self.consumers.estimate_renewal(limit).into(),
            renewal_end: 0,
        };
        if reset_at > now {
            let uncertain_permits = self.count_uncertain_permits().saturating_add(unlogged_permits);
            self.allowance.add_charge(uncertain_permits.into(), now);
        }
        for (permits, due) in self.log.iter_later_grants(sequence) {
            self.allowance.add_charge(permits.into(), due.max(now));
        }
        let reset_at = self.allowance.reset_at;
        if limit > 0 {
            self.allowance.renewal_end =
                reset_at.saturating_add(reset_after.clamp(SECOND, FOLLOW_DURATION));
        }
    }

    /// What may reach the server after the last status's request, besides the later grants: earlier
    /// requests that it has overtaken, and those of other consumers.
    fn count_uncertain_permits(&self) -> u64 {
        let Some((sequence, status)) = self.last_status else { return 0 };
        let overtaken = if self.has_overtaking {
            self.log.count_overtaken(sequence, status.remaining)
        } else {
            0
        };
        let later_grants =
            self.log.iter_later_grants(sequence).filter(|(_, due)| *due < self.allowance.reset_at);
        let in_flight =
            later_grants.fold(overtaken, |sum, (permits, _)| sum.saturating_add(permits));
        let others = if status.is_refilling {
            0
        } else {
            self.consumers.estimate_permits(in_flight, status.limit)
        };
        overtaken.saturating_add(others)
    }

    /// Its figure is out of date, but shows whether the last status had counted its request.
    fn record_older_response(&mut self, sequence: u64, remaining: u64, now: u64) {
        let previous = self.count_uncertain_permits();
        let last_remaining = self.last_status.map_or(0, |(_, last)| last.remaining);
        // A count that differs by more than the requests in flight is from an earlier window.
        if last_remaining.abs_diff(remaining) <= self.log.count_permits() {
            self.has_overtaking |= remaining < last_remaining;
            self.consumers.record_count(remaining);
        }
        self.log.record_response(sequence, remaining);
        if now < self.allowance.reset_at {
            self.allowance
                .add_charge(i128::from(self.count_uncertain_permits()) - i128::from(previous), now);
        }
    }

    #[cfg(feature = "keyed")]
    pub fn get_heap_bytes(&self) -> usize {
        self.log.get_heap_bytes()
    }
}
