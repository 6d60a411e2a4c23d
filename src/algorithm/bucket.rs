//! A bucket's operations on its word: the arithmetic of [`Gcra`], with the refunds of its ledger.

use super::gcra::{BucketKind, Gcra};
use super::ledger::BucketLedger;
use super::saved::{SavedState, get_time_left};
use super::scale::LAST_POSITION;
use super::{
    Algorithm, Balance, BurstKind, Change, Charge, Debt, Decision, Edit, OTHER_ALGORITHM, Origin,
    QuotaStatus, ReadyTime, Refund, RefundOutcome, Request, Reservation, Times,
};
use crate::outcome::{Denied, NEVER};
use crate::rate::Rate;
use crate::state::{ObservedState, UpdateError};

impl Gcra {
    pub(super) fn save_word(&self, word: u64, now: u64) -> SavedState {
        SavedState::Bucket {
            backlog: get_time_left(word, self.get_position(now)),
            permit_cost: self.scale.interval,
        }
    }

    /// A request that does not fit now, or that must not fall due now.
    #[inline(never)]
    fn reserve_later(
        &self,
        observed: &mut ObservedState<'_>,
        now: u64,
        request: Request,
        upfront_cost: u64,
        ledger: Option<&mut BucketLedger>,
    ) -> Result<Decision, UpdateError> {
        let previous = observed.get_value();
        let mut start = previous.max(self.get_position(now));
        let own_time = self.compute_ready_time(start, request.permits, upfront_cost);
        let ready_time = request.restrict_ready_time(own_time);
        let (due, delay) = match ready_time.check_wait(now, request.max_wait) {
            Ok(delay) => (now + delay, delay),
            Err(denied) => return Ok(Err(denied)),
        };
        let is_deferred = due > own_time.ready_at.max(now);
        if is_deferred {
            start = start.max(self.get_position(due));
        }
        let next = start + self.get_cost(request.permits);
        if due > self.scale.end || next > LAST_POSITION {
            return Ok(Err(Denied::FOREVER));
        }
        let ledger = match ledger {
            // The TAT alone does not show when a deferred charge falls due.
            None if is_deferred => return Err(UpdateError::NeedsLedger),
            ledger => ledger.filter(|_| is_deferred),
        };
        observed.swap_state(next)?;
        if let Some(ledger) = ledger {
            ledger.record_deferred_charge(due, previous, next);
        }
        let unused = self.get_position(due) + self.burst_tolerance - start;
        Ok(Ok(Reservation { due, delay, receipt: self.pack_receipt(unused) }))
    }
}

impl Algorithm for Gcra {
    type State = ();
    type Ledger = BucketLedger;

    #[inline]
    fn create_state(&self, now: u64, origin: Origin) -> (u64, ()) {
        let arrival_time = match (origin, self.kind) {
            (Origin::Limiter, BucketKind::Bursty { .. }) => {
                self.get_position(now) + self.burst_tolerance
            }
            (Origin::Limiter, _) => 0,
            (Origin::Key(debt), _) => self.get_initial_arrival_time(now, debt),
            (Origin::Conversion { balance, .. }, _) => self.convert_balance(balance),
            (Origin::Saved { state, .. }, _) => {
                let SavedState::Bucket { backlog, permit_cost } = *state else {
                    unreachable!("{OTHER_ALGORITHM}")
                };
                let backlog = (u128::from(backlog) * u128::from(self.scale.interval))
                    .div_ceil(permit_cost.into());
                (backlog + u128::from(self.get_position(now))).min(LAST_POSITION.into()) as u64
            }
        };
        (arrival_time, ())
    }

    #[inline(always)]
    fn try_reserve(
        &self,
        _: &(),
        observed: &mut ObservedState<'_>,
        Times { now, .. }: Times,
        request: Request,
        ledger: Option<&mut BucketLedger>,
    ) -> Result<Decision, UpdateError> {
        if request.permits > self.get_max_permits() || now > self.scale.end {
            return Ok(Err(refuse_forever()));
        }
        // Neither product overflows, because of `max_permits`.
        let cost = request.permits * self.scale.interval;
        let upfront_cost = match request.permits * self.prepaid_interval {
            0 if request.is_divisible() => cost - self.scale.interval,
            prepaid_cost => prepaid_cost,
        };
        let position = self.scale.get_position(now);
        let start = observed.get_value().max(position);
        let limit = position + self.burst_tolerance;
        if start + upfront_cost <= limit && request.not_before <= now {
            if start + cost > LAST_POSITION {
                return Ok(Err(refuse_forever()));
            }
            observed.swap_state(start + cost)?;
            let receipt = self.pack_receipt(limit - start);
            return Ok(Ok(Reservation { due: now, delay: 0, receipt }));
        }
        if request.max_wait > 0 || request.not_before > now {
            return self.reserve_later(observed, now, request, upfront_cost, ledger);
        }
        Ok(Err(match self.scale.get_time(start + upfront_cost - self.burst_tolerance) {
            NEVER => refuse_forever(),
            ready_at => Denied { wait: ready_at - now },
        }))
    }

    fn add_charge(
        &self,
        _: &(),
        observed: &mut ObservedState<'_>,
        Times { now, .. }: Times,
        Charge { permits, .. }: Charge,
        _: &mut BucketLedger,
    ) -> Result<u64, UpdateError> {
        let start = observed.get_value().max(self.get_position(now));
        observed.swap_state(start.saturating_add(self.get_cost(permits)).min(LAST_POSITION))?;
        Ok(permits)
    }

    fn refund_charge(
        &self,
        _: &(),
        observed: &mut ObservedState<'_>,
        now: u64,
        refund: Refund,
        ledger: &mut BucketLedger,
        next_sequence: &dyn Fn() -> u64,
    ) -> Result<RefundOutcome, UpdateError> {
        ledger.apply_refund(self, observed, now, refund, next_sequence)
    }

    #[inline]
    fn get_ready_time(
        &self,
        _: &(),
        word: u64,
        now: u64,
        queued_permits: u64,
        permits: u64,
    ) -> ReadyTime {
        let start = word.max(self.get_position(now)).saturating_add(self.get_cost(queued_permits));
        self.compute_ready_time(start, permits, permits.saturating_mul(self.prepaid_interval))
    }

    #[inline(always)]
    fn fits_now(&self, _: &(), word: u64, now: u64, permits: u64) -> bool {
        let position = self.get_position(now);
        permits <= self.get_max_permits()
            && word.max(position) + permits * self.prepaid_interval
                <= position + self.burst_tolerance
    }

    #[inline]
    fn get_status(&self, _: &(), word: u64, now: u64) -> QuotaStatus {
        self.compute_status(word, now)
    }

    fn describe_burst(&self) -> (BurstKind, Rate) {
        (if self.is_prepaid() { BurstKind::Bucket } else { BurstKind::Pacer }, self.rate)
    }

    fn count_later_permits(
        &self,
        _: &(),
        word: u64,
        grant: Refund,
        ledger: &mut BucketLedger,
    ) -> Option<u64> {
        Some(word.saturating_sub(ledger.find_end(self, grant)?) / self.scale.interval)
    }

    fn get_debt(&self, _: &(), word: u64, now: u64) -> Debt {
        self.compute_debt(word, now)
    }

    fn get_balance(&self, _: &(), word: u64, now: u64) -> Balance {
        self.compute_balance(word, now)
    }

    fn save_state(
        &self,
        _: &(),
        observed: &ObservedState<'_>,
        now: u64,
    ) -> Result<SavedState, UpdateError> {
        Ok(self.save_word(observed.get_value(), now))
    }

    fn migrate_state(&self, _: &(), word: u64, now: u64, next: &Self, _: Edit) -> (u64, ()) {
        (self.convert_arrival_time(word, now, next), ())
    }

    fn record_change(&self, ledger: &mut BucketLedger, change: Change) {
        ledger.record_policy_change(*self, change.word, change.changed_at, change.sequences);
    }

    fn keeps_grants(&self, next: &Self) -> bool {
        self.is_prepaid() == next.is_prepaid()
    }

    #[inline(always)]
    fn as_gcra(&self) -> Option<&Self> {
        Some(self)
    }
}

/// Marks its branch as unlikely, so that the swap does not wait for a conditional move.
#[cold]
fn refuse_forever() -> Denied {
    Denied::FOREVER
}
