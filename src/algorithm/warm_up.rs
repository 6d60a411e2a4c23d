//! Guava's warm-up algorithm.
//!
//! Its two quantities, the next free time and the warmth, need more than 64 bits. But within a
//! *busy period* without idle time, both follow from how the period began and from the permits
//! reserved since. So the word counts permits, and a reservation is one swap. After a gap, a caller
//! seals the word and records the next period's start beside the last one's. Any thread that loads
//! a sealed word can complete that, so none waits.
//!
//! A caller far below the rate finds the limiter cold each time. A period that starts cold and has
//! one permit is described by its start alone, so the word holds that, and the grant is one swap.

mod period;

use core::sync::atomic::Ordering::{AcqRel, Acquire};

pub use period::WarmUpState;
use period::*;

use super::saved::{SavedState, get_time_left};
use super::scale::FixedPoint;
use super::sliding_log::receipt::{pack_postponement, unpack_postponement};
use super::{
    Algorithm, Balance, BurstKind, Charge, Debt, Decision, Edit, HORIZON, OTHER_ALGORITHM, Origin,
    QuotaStatus, ReadyTime, Refund, RefundOutcome, Request, Reservation, Times, rescale_amount,
};
use crate::outcome::{Denied, NEVER, UNKNOWN_RECEIPT};
use crate::rate::Rate;
use crate::state::{ObservedState, UpdateError};
use crate::sync::CAN_MIGRATE;

/// The last time at which permits can fall due: 146 years.
const END: u64 = 1 << 62;

/// Warmth is measured in the nanoseconds of idle time that would undo it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WarmUp {
    pub rate: Rate,
    /// The warm-up period, which is the most warmth.
    pub max_warmth: u64,
    pub cold_factor: f64,
    interval: FixedPoint,
    warmth_per_permit: f64,
    /// The share of the slope that a unit of warmth climbs. Past the slope, permits cost the
    /// stable interval.
    slope_per_warmth: f64,
    /// What the whole slope costs on top of the stable intervals, in nanoseconds.
    surcharge: f64,
    cold_interval: f64,
    /// This long after its start, a compact period has certainly left the limiter cold.
    compact_recovery_time: u64,
    max_permits: u64,
}

/// Times and counts are below 2^63, where the signed conversions are single instructions.
#[inline]
fn to_float(value: u64) -> f64 {
    value.cast_signed() as f64
}

#[inline]
fn round_float(value: f64) -> u64 {
    ((value + 0.5) as i64).max(0).cast_unsigned()
}

impl WarmUp {
    pub const fn new(rate: Rate, max_warmth: u64, cold_factor: f64) -> Self {
        let interval = rate.period as f64 / rate.count as f64;
        // Guava stores `max_warmth / interval` times this many permits on the slope, and half below.
        let slope_share = 2.0 / (1.0 + cold_factor);
        let slope = max_warmth as f64 * slope_share / (0.5 + slope_share);
        let max_permits = (HORIZON as u128 * rate.count as u128 / rate.period as u128) as u64;
        Self {
            rate,
            max_warmth,
            cold_factor,
            interval: FixedPoint::from_ratio(rate.period, rate.count),
            warmth_per_permit: interval / (0.5 + slope_share),
            slope_per_warmth: if max_warmth == 0 { 0.0 } else { 1.0 / slope },
            surcharge: max_warmth as f64 * (cold_factor - 1.0) / (1.0 + cold_factor),
            cold_interval: interval * cold_factor,
            // Its cost, its warmth and the gap that a refusal fills, with room for their rounding.
            compact_recovery_time: (interval
                * (2.0 * cold_factor + 1.0 / (0.5 + slope_share))
                * 1.000_001
                + 8.0) as u64,
            max_permits: if max_permits < COUNT { max_permits } else { COUNT - 1 },
        }
    }

    #[inline]
    fn get_remaining_surcharge(&self, warmth: f64) -> f64 {
        let share = 1.0 - warmth * self.slope_per_warmth;
        if share > 0.0 { self.surcharge * share * share } else { 0.0 }
    }

    #[inline]
    fn get_unbounded_warmth(&self, period: BusyPeriod) -> f64 {
        to_float(period.warmth) + to_float(period.permits) * self.warmth_per_permit
    }

    #[inline]
    fn get_warmth(&self, period: BusyPeriod) -> u64 {
        round_float(self.get_unbounded_warmth(period)).min(self.max_warmth)
    }

    /// When the period's permits are paid off.
    #[inline]
    fn get_free_time(&self, period: BusyPeriod) -> u64 {
        let surcharge = self.get_remaining_surcharge(to_float(period.warmth))
            - self.get_remaining_surcharge(self.get_unbounded_warmth(period));
        let cost = self.interval.multiply_by(period.permits).saturating_add(round_float(surcharge));
        match period.start.saturating_add(cost) {
            time if time > END || period.permits == COUNT => NEVER,
            time => time,
        }
    }

    /// The period that follows `period` if it starts at `start`.
    #[inline]
    fn get_next_period(
        &self,
        period: BusyPeriod,
        word: u64,
        free_at: u64,
        start: u64,
    ) -> BusyPeriod {
        let gap = start.saturating_sub(free_at);
        // Had the refused request waited, it would have filled the gap.
        let idle_time =
            if word & REFUSED != 0 && to_float(gap) <= self.cold_interval { 0 } else { gap };
        let warmth = self.get_warmth(period).saturating_sub(idle_time);
        BusyPeriod { start, warmth, permits: 0, is_odd: !period.is_odd }
    }

    /// Seals the word and agrees with any racing callers on the next period, proposing `start`.
    #[inline]
    fn start_next_period(
        &self,
        state: &WarmUpState,
        observed: &mut ObservedState<'_>,
        (period, free_at): (BusyPeriod, u64),
        start: u64,
    ) -> Result<BusyPeriod, UpdateError> {
        // Each load pairs with the swap of the same atomic below.
        let next_start = &state.period_starts[usize::from(!period.is_odd)];
        let (mut agreed, old_cold_at) =
            (next_start.time.load(Acquire), next_start.cold_at.load(Acquire));
        let min_start = state.min_next_start.load(Acquire);
        if observed.get_value() & SEALED == 0 {
            observed.swap_state(observed.get_value() | SEALED)?;
        } else {
            observed.validate_read()?;
        }
        if agreed <= period.start {
            let proposal = start.max(min_start);
            let swapped = next_start.time.compare_exchange(agreed, proposal, AcqRel, Acquire);
            agreed = swapped.err().unwrap_or(proposal);
            if agreed != proposal {
                // The winner may belong to a later period.
                observed.validate_read()?;
            }
        }
        if agreed.max(min_start) < start {
            let _ = state.min_next_start.compare_exchange(min_start, start, AcqRel, Acquire);
        }
        let next = self.get_next_period(period, observed.get_value(), free_at, agreed);
        // A cold period needs no write, since an earlier `cold_at` also reads as no warmth. Racers
        // compute the same value, so a failure means that it is there already.
        if next.warmth > 0 || old_cold_at > next.start {
            let cold_at = next.start + next.warmth;
            let _ = next_start.cold_at.compare_exchange(old_cold_at, cold_at, AcqRel, Acquire);
        }
        Ok(next)
    }

    /// Its receipt tells a refund how much earlier than `not_before` the limiter alone was ready. It takes
    /// scalars, so that other requests need not be built in memory.
    #[cold]
    #[inline(never)]
    fn reserve_deferred(
        &self,
        state: &WarmUpState,
        observed: &mut ObservedState<'_>,
        times: Times,
        [permits, max_wait, not_before]: [u64; 3],
    ) -> Result<Decision, UpdateError> {
        let free_at = self.get_free_time(state.load_period(observed.get_value()));
        let receipt = pack_postponement(if free_at <= times.now {
            NEVER
        } else {
            not_before.saturating_sub(free_at)
        });
        let request = Request { not_before, ..Request::new(permits, max_wait) };
        let decision = self.reserve_in_period(state, observed, times, request)?;
        Ok(decision.map(|reservation| Reservation { receipt, ..reservation }))
    }

    #[inline(always)]
    fn reserve_in_period(
        &self,
        state: &WarmUpState,
        observed: &mut ObservedState<'_>,
        Times { started_at, now }: Times,
        request: Request,
    ) -> Result<Decision, UpdateError> {
        let mut period = state.load_period(observed.get_value());
        // Any period that is free at some moment of this call will do. Insisting on the latest
        // reading would let racing callers end each other's periods for ever.
        let earliest = started_at.max(request.not_before);
        let mut free_at = self.get_free_time(period);
        let is_payable = now.max(earliest) <= END && request.permits <= self.max_permits;
        let ready_at = if is_payable { free_at.max(request.not_before) } else { NEVER };
        if let Err(denied) = ReadyTime::new(ready_at).check_wait(now, request.max_wait) {
            return set_refused_flag(observed).map(|()| Err(denied));
        }
        let word = observed.get_value();
        if (free_at + 1..=COUNT).contains(&earliest)
            && request.permits == 1
            && word & SEALED == 0
            && self.get_next_period(period, word, free_at, earliest).warmth == 0
        {
            observed.swap_state(word & ODD | COMPACT | earliest)?;
            let delay = earliest.saturating_sub(now);
            return Ok(Ok(Reservation { due: earliest, delay, receipt: UNKNOWN_RECEIPT }));
        }

        state.expand_word(observed, period)?;
        // A period is also replaced when its count has no room.
        if free_at < earliest || period.permits + request.permits >= COUNT || word & SEALED != 0 {
            let start = free_at.max(earliest).max(period.start + 1);
            period = self.start_next_period(state, observed, (period, free_at), start)?;
            if period.start != start {
                observed.swap_state(period.pack_word())?;
                return Err(UpdateError::Conflict);
            }
            free_at = free_at.max(earliest);
        }
        observed.swap_state(period.add_permits(request.permits).pack_word())?;
        Ok(Ok(Reservation {
            due: free_at,
            delay: free_at.saturating_sub(now),
            receipt: UNKNOWN_RECEIPT,
        }))
    }
}

impl Algorithm for WarmUp {
    type State = WarmUpState;
    type Ledger = ();

    // A refusal sets `REFUSED`, so it must not come from a stale timestamp.
    fn allows_early_timestamp(&self) -> bool {
        false
    }

    fn create_state(&self, now: u64, origin: Origin) -> (u64, WarmUpState) {
        let start = match origin {
            Origin::Limiter => 0,
            Origin::Key(debt) => debt.repaid_at,
            Origin::Saved { state, .. } => {
                let SavedState::WarmUp { free_in, warmth } = *state else {
                    unreachable!("{OTHER_ALGORITHM}")
                };
                return WarmUpState::new(
                    now.saturating_add(free_in).min(END + 1),
                    warmth.min(self.max_warmth),
                    0,
                );
            }
            Origin::Conversion { balance, .. } => balance
                .at
                .saturating_add(self.interval.multiply_by(u64::from(balance.permits == 0))),
        };
        WarmUpState::new(start.min(END), 0, 0)
    }

    #[inline(always)]
    #[allow(clippy::needless_match)]
    fn try_reserve(
        &self,
        state: &WarmUpState,
        observed: &mut ObservedState<'_>,
        times: Times,
        request: Request,
        _: Option<&mut ()>,
    ) -> Result<Decision, UpdateError> {
        let (word, now) = (observed.get_value(), times.now);
        if word & COMPACT != 0
            && request.permits == 1
            && (request.not_before..=COUNT).contains(&now)
            && now.saturating_sub(word & COUNT) >= self.compact_recovery_time
        {
            observed.swap_state(word & ODD | COMPACT | now)?;
            return Ok(Ok(Reservation { due: now, delay: 0, receipt: UNKNOWN_RECEIPT }));
        }
        if request.is_divisible() && request.permits > 1 {
            // Single requests would pass one at a time.
            return Ok(Err(Denied { wait: self.interval.multiply_by(request.permits - 1) }));
        }
        if request.not_before > now {
            // Rebuilt, so that the result below need not share the call's memory.
            return Ok(
                match self.reserve_deferred(
                    state,
                    observed,
                    times,
                    [request.permits, request.max_wait, request.not_before],
                )? {
                    Ok(Reservation { due, delay, receipt }) => {
                        Ok(Reservation { due, delay, receipt })
                    }
                    Err(Denied { wait }) => Err(Denied { wait }),
                },
            );
        }
        self.reserve_in_period(state, observed, times, request)
    }

    fn add_charge(
        &self,
        state: &WarmUpState,
        observed: &mut ObservedState<'_>,
        times: Times,
        Charge { permits, .. }: Charge,
        _: &mut (),
    ) -> Result<u64, UpdateError> {
        let request = Request::new(permits.min(self.max_permits), NEVER);
        let decision = self.try_reserve(state, observed, times, request, None)?;
        Ok(if decision.is_ok() { request.permits } else { permits })
    }

    fn refund_charge(
        &self,
        state: &WarmUpState,
        observed: &mut ObservedState<'_>,
        now: u64,
        refund: Refund,
        _: &mut (),
        _: &dyn Fn() -> u64,
    ) -> Result<RefundOutcome, UpdateError> {
        let period = state.load_period(observed.get_value());
        let earlier_permits = period.permits.checked_sub(refund.granted_permits);
        // Only the newest grant can be undone: later ones were promised times that count on it.
        // The first grant of a period can fall due a nanosecond before its start.
        let earlier =
            earlier_permits.map(|permits| BusyPeriod { permits, ..period }).filter(|earlier| {
                let lead = self.get_free_time(*earlier).checked_sub(refund.reservation.due);
                lead.is_some_and(|lead| lead <= u64::from(earlier.permits == 0))
            });
        match earlier.filter(|_| observed.get_value() & SEALED == 0) {
            None => observed.validate_read().map(|()| RefundOutcome::Unchanged),
            Some(BusyPeriod { start, permits: 0, .. })
                if CAN_MIGRATE
                    && start > now
                    && refund.reservation.receipt != UNKNOWN_RECEIPT
                    && refund.returned_permits == refund.granted_permits =>
            {
                // Starts never go back, so only a new state can open the limiter before this one.
                let Reservation { due, receipt, .. } = refund.reservation;
                let free_at = due.saturating_sub(unpack_postponement(receipt));
                observed.validate_read()?;
                Ok(RefundOutcome::NeedsMigration(Edit::RemovePeriod {
                    start,
                    permits: period.permits,
                    free_at,
                }))
            }
            Some(earlier) => {
                state.expand_word(observed, period)?;
                let kept = earlier.add_permits(refund.granted_permits - refund.returned_permits);
                observed.swap_state(kept.pack_word()).map(|()| RefundOutcome::Restored)
            }
        }
    }

    fn get_ready_time(
        &self,
        state: &WarmUpState,
        word: u64,
        now: u64,
        queued_permits: u64,
        permits: u64,
    ) -> ReadyTime {
        let mut period = state.load_period(word);
        let free_at = self.get_free_time(period);
        if free_at < now {
            period = self.get_next_period(period, word, free_at, now);
        }
        let is_payable = permits <= self.max_permits;
        ReadyTime::new(if is_payable {
            self.get_free_time(period.add_permits(queued_permits))
        } else {
            NEVER
        })
    }

    fn get_status(&self, state: &WarmUpState, word: u64, now: u64) -> QuotaStatus {
        let period = state.load_period(word);
        let free_at = self.get_free_time(period);
        let remaining = u64::from((free_at..=END).contains(&now));
        QuotaStatus {
            now,
            limit: 1,
            remaining,
            reset_at: free_at.saturating_add(self.get_warmth(period)),
        }
    }

    fn describe_burst(&self) -> (BurstKind, Rate) {
        (BurstKind::Pacer, self.rate)
    }

    /// Those of the current busy period that fall due later.
    fn count_later_permits(
        &self,
        state: &WarmUpState,
        word: u64,
        grant: Refund,
        _: &mut (),
    ) -> Option<u64> {
        let (period, due) = (state.load_period(word), grant.reservation.due);
        let (mut start, mut end) = (0, period.permits);
        while start < end {
            let permits = start.midpoint(end);
            match self.get_free_time(BusyPeriod { permits, ..period }) < due {
                true => start = permits + 1,
                false => end = permits,
            }
        }
        let own_permits =
            if period.start <= due.saturating_add(1) { grant.granted_permits } else { 0 };
        Some((period.permits - start).saturating_sub(own_permits))
    }

    /// Warmth is dropped, which only slows the key down.
    fn get_debt(&self, state: &WarmUpState, word: u64, _: u64) -> Debt {
        Debt { permits: 1, repaid_at: self.get_free_time(state.load_period(word)) }
    }

    fn get_balance(&self, state: &WarmUpState, word: u64, now: u64) -> Balance {
        let free_at = self.get_free_time(state.load_period(word));
        Balance { permits: 1, at: free_at.max(now), used_permits: u64::from(free_at > now) }
    }

    fn save_state(
        &self,
        state: &WarmUpState,
        observed: &ObservedState<'_>,
        now: u64,
    ) -> Result<SavedState, UpdateError> {
        // Without the mark of a refusal, which only keeps it warmer.
        let (word, period) =
            (observed.get_value() & !REFUSED, state.load_period(observed.get_value()));
        observed.validate_read()?;
        let free_at = self.get_free_time(period);
        let BusyPeriod { start, warmth, .. } =
            self.get_next_period(period, word, free_at, free_at.max(now));
        Ok(SavedState::WarmUp { free_in: get_time_left(start, now), warmth })
    }

    /// As in Guava, the next free time and the share of warmth stay.
    fn migrate_state(
        &self,
        state: &WarmUpState,
        word: u64,
        now: u64,
        next: &Self,
        edit: Edit,
    ) -> (u64, WarmUpState) {
        let mut period = state.load_period(word);
        if let Edit::RemovePeriod { start, permits, free_at } = edit
            && (start, permits) == (period.start, period.permits)
        {
            period = BusyPeriod { start: free_at.max(now).min(start), permits: 0, ..period };
        }
        let free_at = self.get_free_time(period);
        let BusyPeriod { start, warmth, .. } =
            self.get_next_period(period, word, free_at, free_at.max(now));
        let warmth = rescale_amount(warmth, self.max_warmth, next.max_warmth);
        WarmUpState::new(start.min(END + 1), warmth, word & REFUSED)
    }

    fn record_refusal(
        &self,
        state: &WarmUpState,
        observed: &mut ObservedState<'_>,
        now: u64,
    ) -> Result<(), UpdateError> {
        let is_busy = self.get_free_time(state.load_period(observed.get_value())) > now;
        if is_busy { set_refused_flag(observed) } else { Ok(()) }
    }
}
