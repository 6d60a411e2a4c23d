//! Settlement on a bucket: how far a refund may lower the theoretical arrival time (TAT).
//!
//! A refund of a grant removes its cost from every span that starts at or before its due time.
//! Spans that start later keep their charges, so the TAT may fall only by their slack. That slack
//! is at least `end - horizon`, where:
//!
//! - `end` is the TAT that the grant left, less what refunds of earlier grants have lowered it by
//!   since, and never less than its due time plus its cost. The grant's receipt gives the first
//!   term, and this ledger the second.
//! - `horizon` is the latest due time of any later charge: now, or a reservation's.
//!
//! Only the holder of the ledger's lock lowers the TAT. So the word cannot return to a value that
//! the holder has loaded, and a successful swap proves that the bound was computed from the truth.

use alloc::collections::VecDeque;
use core::ops::RangeInclusive;

use super::gcra::Gcra;
use super::scale::LAST_POSITION;
use super::{Ledger, Refund, RefundOutcome};
use crate::outcome::{UNKNOWN_RECEIPT, UNTIMED};
use crate::state::{ObservedState, UpdateError};

/// Past this many, neighbouring records are merged, which only makes refunds smaller.
const MAX_REFUND_RECORDS: usize = 1_024;

/// A grant from before this many changes of policy is not refunded.
const MAX_POLICY_CHANGES: usize = 32;

#[derive(Clone)]
pub struct BucketLedger {
    /// In order of `sequence`.
    refunds: VecDeque<RefundRecord>,
    /// Oldest first.
    changes: VecDeque<PolicyChange>,
    /// Grants with a lower sequence number are not refunded.
    min_sequence: u64,
    /// No charge falls due later, unless the TAT or `deferred_charge` shows it.
    horizon: u64,
    deferred_charge: Option<DeferredCharge>,
}

/// A refund that lowered the TAT under later grants.
#[derive(Clone, Copy)]
struct RefundRecord {
    /// Grants with a higher sequence number were made after this refund.
    sequence: u64,
    /// Grants with a lower sequence number were made before the refunded one.
    grant_sequence: u64,
    permits: u64,
    /// From then on, no grant that this refund affects has anything left to restore.
    expires_at: u64,
}

#[derive(Clone)]
struct PolicyChange {
    previous: Gcra,
    changed_at: u64,
    /// Debt keeps its due time, so that a permit of it became less than one of a slower policy.
    had_debt: bool,
    /// A grant with one of these sequence numbers raced the change.
    sequences: RangeInclusive<u64>,
}

/// The newest charge that fell due later than the bucket alone required.
#[derive(Clone, Copy)]
struct DeferredCharge {
    due: u64,
    previous_arrival_time: u64,
    next_arrival_time: u64,
}

/// What is known of a grant under one policy, in that policy's positions.
struct GrantBounds {
    /// A lower bound on the TAT that the grant left, in the history of kept charges.
    end: u64,
    /// The most that may be restored.
    restorable: u64,
    /// Whether the policy has changed since. Later charges may then have shrunk below a permit.
    is_converted: bool,
}

impl Ledger for BucketLedger {
    const EMPTY: Self = Self {
        refunds: VecDeque::new(),
        changes: VecDeque::new(),
        min_sequence: 0,
        horizon: 0,
        deferred_charge: None,
    };

    fn get_expiry(&self) -> u64 {
        self.refunds.back().map_or(0, |record| record.expires_at)
    }

    fn get_heap_bytes(&self) -> usize {
        self.refunds.capacity() * size_of::<RefundRecord>()
            + self.changes.capacity() * size_of::<PolicyChange>()
    }

    fn as_bucket_ledger(&mut self) -> Option<&mut Self> {
        Some(self)
    }
}

impl BucketLedger {
    pub(super) fn record_deferred_charge(&mut self, due: u64, previous: u64, next: u64) {
        self.clear_deferred_charge();
        self.deferred_charge =
            Some(DeferredCharge { due, previous_arrival_time: previous, next_arrival_time: next });
    }

    fn clear_deferred_charge(&mut self) {
        self.horizon = self.horizon.max(self.deferred_charge.take().map_or(0, |charge| charge.due));
    }

    /// `arrival_time` is the last TAT under `previous`, or the highest if keys share this ledger.
    pub fn record_policy_change(
        &mut self,
        previous: Gcra,
        arrival_time: u64,
        now: u64,
        sequences: RangeInclusive<u64>,
    ) {
        self.clear_deferred_charge();
        let kept_count = if self.has_refilled(&previous, now) { 0 } else { MAX_POLICY_CHANGES - 1 };
        self.drop_changes(kept_count);
        let had_debt = arrival_time > previous.get_position(now) + previous.burst_tolerance;
        self.changes.push_back(PolicyChange { previous, changed_at: now, had_debt, sequences });
    }

    /// Whether `current` has lasted a whole refill, so that earlier grants have nothing left to restore.
    pub fn has_refilled(&self, current: &Gcra, now: u64) -> bool {
        self.changes.back().is_some_and(|last| current.get_refill_time(last.changed_at) <= now)
    }

    fn drop_changes(&mut self, kept_count: usize) {
        for dropped in self.changes.drain(..self.changes.len().saturating_sub(kept_count)) {
            self.min_sequence = self.min_sequence.max(dropped.sequences.end() + 1);
        }
    }

    /// Keeps the latest changes of policy that `max_bytes` holds, rounded up.
    #[cfg(feature = "keyed")]
    pub fn shrink_changes(&mut self, max_bytes: usize) {
        self.drop_changes(max_bytes.div_ceil(size_of::<PolicyChange>()));
        self.changes.shrink_to_fit();
    }

    pub(super) fn apply_refund(
        &mut self,
        gcra: &Gcra,
        observed: &mut ObservedState<'_>,
        now: u64,
        refund: Refund,
        next_sequence: &dyn Fn() -> u64,
    ) -> Result<RefundOutcome, UpdateError> {
        let (arrival_time, position) = (observed.get_value(), gcra.get_position(now));
        // A saturated TAT has lost count of its charges.
        let bounds = self.compute_bounds(gcra, refund).filter(|_| arrival_time < LAST_POSITION);
        // A grant that ends past the TAT was made under the policy of a key's earlier entry.
        let bounds = bounds.filter(|bounds| bounds.end <= arrival_time + gcra.scale.interval);
        let Some(GrantBounds { end, restorable, is_converted }) = bounds else {
            return Ok(RefundOutcome::Unchanged);
        };
        let horizon = self.get_horizon(gcra, arrival_time);
        // A later charge would have added a whole interval, unless it is a converted reservation.
        let ends_at_word = arrival_time.saturating_sub(end) < gcra.scale.interval;
        let is_newest = ends_at_word && !(is_converted && horizon > position);
        let undone_charge = self.deferred_charge.filter(|charge| {
            // After a partial refund, a smaller grant can have the same due time and end.
            let start = charge.previous_arrival_time.max(gcra.get_position(charge.due));
            is_newest
                && charge.next_arrival_time - start == gcra.get_cost(refund.granted_permits)
                && (charge.due, charge.next_arrival_time) == (refund.reservation.due, arrival_time)
                && refund.returned_permits == refund.granted_permits
        });
        let lowered = match undone_charge {
            Some(charge) => charge.previous_arrival_time.max(position),
            None if is_newest => arrival_time.saturating_sub(restorable).max(position),
            None => arrival_time - restorable.min(end.saturating_sub(horizon.max(position))),
        };
        if lowered >= arrival_time {
            return Ok(RefundOutcome::Unchanged);
        }
        observed.swap_state(lowered)?;
        if undone_charge.is_some() {
            self.deferred_charge = None;
        } else if !is_newest || is_converted {
            self.clear_deferred_charge();
            self.horizon = self.horizon.max(gcra.get_reset_time(horizon));
            // Other keys advance a shard's sequence too. Only this ledger's events order its grants, so
            // that no result depends on those keys.
            let earlier_count =
                self.refunds.partition_point(|record| record.sequence < refund.sequence);
            let last_refund =
                earlier_count.checked_sub(1).map(|index| self.refunds[index].sequence);
            self.record_refund(
                now,
                RefundRecord {
                    // After the swap, so that a grant that loads a later number follows it.
                    sequence: next_sequence(),
                    grant_sequence: last_refund.map_or(0, |sequence| sequence + 1),
                    permits: (arrival_time - lowered).div_ceil(gcra.scale.interval),
                    expires_at: gcra.get_reset_time(arrival_time).max(self.get_expiry()),
                },
            );
        } else if refund.returned_permits < refund.granted_permits {
            // The lowered TAT no longer shows when the rest falls due.
            let due = refund.reservation.due;
            self.horizon = self.horizon.max(if due & UNTIMED == 0 { due } else { now });
        }
        Ok(RefundOutcome::Restored)
    }

    /// A lower bound on the TAT that `grant` left.
    pub(super) fn find_end(&self, gcra: &Gcra, grant: Refund) -> Option<u64> {
        self.compute_bounds(gcra, grant).map(|bounds| bounds.end)
    }

    /// A position after which no charge falls due.
    fn get_horizon(&self, gcra: &Gcra, arrival_time: u64) -> u64 {
        let unpaid_cost = if gcra.is_prepaid() { 0 } else { gcra.scale.interval };
        let recorded = self.deferred_charge.map_or(0, |charge| charge.due).max(self.horizon);
        arrival_time
            .saturating_sub(gcra.burst_tolerance + unpaid_cost)
            .max(gcra.get_position(recorded))
    }

    /// Follows the grant from its own policy to `current`.
    fn compute_bounds(&self, current: &Gcra, refund: Refund) -> Option<GrantBounds> {
        let Refund { reservation, sequence, granted_permits, returned_permits } = refund;
        if sequence < self.min_sequence {
            return None;
        }
        let change_index =
            self.changes.partition_point(|change| *change.sequences.end() < sequence);
        let first_change = self.changes.get(change_index);
        let gcra = first_change.map_or(current, |change| &change.previous);
        if granted_permits > gcra.get_max_permits() {
            return None;
        }
        let is_ambiguous = first_change.is_some_and(|change| change.sequences.contains(&sequence));
        let is_untimed = reservation.due & UNTIMED != 0;
        // A position means nothing without its policy.
        if is_untimed && (is_ambiguous || reservation.receipt == UNKNOWN_RECEIPT) {
            return None;
        }
        // Across a change the order of grants is lost, and an untimed grant does not check its own.
        let is_ordered = first_change.is_none() && !is_untimed;
        let later_refunds =
            self.refunds.iter().rev().take_while(|record| record.sequence >= sequence);
        let lowered_permits = later_refunds
            .filter(|record| record.grant_sequence <= sequence || !is_ordered)
            .fold(0, |sum: u64, record| sum.saturating_add(record.permits));

        let (start, min_start) = if is_untimed {
            (reservation.due & !UNTIMED, 0)
        } else {
            let (due, unused) =
                (gcra.get_position(reservation.due), gcra.unpack_receipt(reservation.receipt));
            let start =
                if is_ambiguous { 0 } else { (due + gcra.burst_tolerance).saturating_sub(unused) };
            // A grant that waited out a block within its call reports no delay.
            let may_have_waited = reservation.delay > 0 || gcra.get_block_length() > 0;
            // A wait is rounded up to a nanosecond, so it may have ended at any position in the last one.
            let earliest = gcra.get_position(reservation.due.saturating_sub(1)) + 1;
            (start, if may_have_waited { due.min(earliest) } else { due })
        };
        let cost = gcra.get_cost(granted_permits);
        let mut bounds = GrantBounds {
            end: start
                .saturating_sub(gcra.get_cost(lowered_permits))
                .max(min_start)
                .saturating_add(cost),
            restorable: gcra.get_cost(returned_permits),
            is_converted: first_change.is_some(),
        };
        for (index, change) in self.changes.iter().enumerate().skip(change_index) {
            let next = self.changes.get(index + 1).map_or(current, |change| &change.previous);
            let backlog =
                bounds.end.saturating_sub(change.previous.get_position(change.changed_at));
            // Debt kept its due time, and so no longer stands for a count of permits.
            if backlog > change.previous.burst_tolerance {
                return None;
            }
            let unpaid = bounds.restorable.min(backlog);
            bounds.restorable = change.previous.convert_stored_amount(unpaid, next);
            if change.had_debt {
                let duration = change.previous.scale.get_time(unpaid).saturating_sub(1);
                bounds.restorable = bounds.restorable.min(next.get_position(duration));
            }
            bounds.end = change.previous.convert_arrival_time(bounds.end, change.changed_at, next);
        }
        Some(bounds)
    }

    fn record_refund(&mut self, now: u64, record: RefundRecord) {
        while let Some(expired) = self.refunds.front().filter(|oldest| oldest.expires_at <= now) {
            self.min_sequence = self.min_sequence.max(expired.sequence + 1);
            self.refunds.pop_front();
        }
        if self.refunds.len() >= MAX_REFUND_RECORDS {
            // Halves the resolution of the older half.
            let newer = self.refunds.split_off(MAX_REFUND_RECORDS / 2);
            let pairs = self.refunds.make_contiguous().as_chunks::<2>().0.iter();
            let merged = pairs.map(|[older, newer]| RefundRecord {
                grant_sequence: older.grant_sequence.min(newer.grant_sequence),
                permits: older.permits.saturating_add(newer.permits),
                ..*newer
            });
            self.refunds = merged.chain(newer).collect();
        }
        self.refunds.push_back(record);
    }
}
