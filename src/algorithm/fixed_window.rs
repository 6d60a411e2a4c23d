//! The fixed window: a count for each window of a [`Schedule`].
//!
//! The word is the newest window's index, above the permits used in it. So it only grows as time
//! passes, like a bucket's, and a window's first grant needs no write to end the last one. The
//! permits have more bits than the count needs: they keep an overrun, and the use under a higher count.
//!
//! A reservation for a later window closes the earlier ones, so that callers keep their order. The
//! ledger keeps the words that it replaced, for settlements in those windows and for its own refund.

use alloc::vec::Vec;

use super::saved::SavedState;
use super::schedule::{END, Schedule};
use super::{
    Algorithm, Balance, BurstKind, Change, Charge, Debt, Decision, Edit, InlineAlgorithm, Ledger,
    OTHER_ALGORITHM, Origin, QuotaStatus, ReadyTime, Refund, RefundOutcome, Request, Reservation,
    Times,
};
use crate::clock::{UnixMapping, WallClock};
use crate::error::Checked;
use crate::outcome::{Denied, NEVER, RECEIPT_BITS, UNTIMED};
use crate::rate::Rate;
use crate::state::{ObservedState, UpdateError};

/// A receipt has the low bits of its window's index, so that a small step of the system's time
/// does not mislead a settlement. They follow a clear bit, in the 7 that the largest tuple keeps.
const INDEX_BITS: u32 = 6;
const INDEX_SHIFT: u32 = RECEIPT_BITS - 1 - INDEX_BITS;

/// Below them are the low bits of the word that the grant left, and a clear bit that a tuple sets.
const WORD_MASK: u32 = (1 << INDEX_SHIFT) - 2;

#[derive(Clone, Copy, Debug)]
pub struct WindowCounter {
    pub rate: Rate,
    pub schedule: Schedule,
    pub wall_clock: WallClock,
    /// The bits below the index.
    shift: u32,
}

/// The wall clock is the limiter's, and no part of the policy.
impl PartialEq for WindowCounter {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.rate.count == other.rate.count && self.schedule == other.schedule
    }
}

impl Eq for WindowCounter {}

/// The words that reservations for later windows have replaced, oldest first.
pub struct WindowLedger(Vec<u64>);

impl Ledger for WindowLedger {
    const EMPTY: Self = Self(Vec::new());

    fn get_heap_bytes(&self) -> usize {
        self.0.capacity() * size_of::<u64>()
    }
}

impl WindowCounter {
    pub const fn new(rate: Rate) -> Checked<Self> {
        // A calendar's windows can be shorter than the period, and start before the epoch.
        let shift = (END / rate.period + 64).leading_zeros() - 1;
        if rate.count >> shift != 0 {
            return Err(
                "the rate is too fast for a fixed window, which holds up to about 500,000,000 a second",
            );
        }
        Ok(Self {
            rate,
            schedule: Schedule::new(rate.period),
            wall_clock: WallClock::UNBOUND,
            shift,
        })
    }

    #[inline(always)]
    fn pack_word(&self, index: u64, used_permits: u64) -> u64 {
        index << self.shift | used_permits.min(!(u64::MAX << self.shift))
    }

    #[inline(always)]
    fn unpack_word(&self, word: u64) -> (u64, u64) {
        (word >> self.shift, word & !(u64::MAX << self.shift))
    }

    #[inline]
    fn get_index(&self, mapping: UnixMapping, time: u64) -> u64 {
        self.schedule.get_index(mapping.to_unix_time(time).min(END))
    }

    /// The word of the window at `time`, with nothing used. Any up to it has recovered by then.
    #[inline]
    pub fn get_position(&self, time: u64) -> u64 {
        self.get_index(self.wall_clock.load_mapping(time), time) << self.shift
    }

    #[inline]
    fn get_start_time(&self, mapping: UnixMapping, index: u64) -> u64 {
        match self.schedule.get_start(index) {
            start @ ..=END => mapping.to_timeline(start),
            _ => NEVER,
        }
    }

    #[inline]
    fn get_reset_time(&self, mapping: UnixMapping, word: u64) -> u64 {
        let (index, used_permits) = self.unpack_word(word);
        if word == 0 {
            0
        } else {
            self.get_start_time(mapping, index + u64::from(used_permits > 0))
        }
    }

    #[inline(always)]
    fn create_reservation(index: u64, word: u64, due: u64, delay: u64) -> Reservation {
        let receipt =
            (index as u32 % (1 << INDEX_BITS)) << INDEX_SHIFT | (word << 1) as u32 & WORD_MASK;
        Reservation { due, delay, receipt }
    }

    /// The index of the window that `reservation` was charged to.
    fn find_window(&self, mapping: UnixMapping, reservation: Reservation) -> u64 {
        let estimate = self.get_index(mapping, reservation.due);
        let low_bits = u64::from(reservation.receipt >> INDEX_SHIFT);
        if low_bits >> INDEX_BITS != 0 {
            return estimate;
        }
        let difference = low_bits.wrapping_sub(estimate).cast_signed();
        estimate.saturating_add_signed(difference << (64 - INDEX_BITS) >> (64 - INDEX_BITS))
    }

    fn compute_ready_time(&self, mapping: UnixMapping, word: u64, permits: u64) -> u64 {
        let (index, used_permits) = self.unpack_word(word);
        let count = self.rate.count;
        let window_count = used_permits.min(count).saturating_add(permits - 1) / count;
        self.get_start_time(mapping, index.saturating_add(window_count))
    }

    pub(super) fn save_word(&self, word: u64, _: u64) -> SavedState {
        let (index, used) = self.unpack_word(word);
        let [start, end] = [index, index + 1].map(|index| self.schedule.get_start(index));
        SavedState::FixedWindow { unix_time: start.midpoint(end).min(END), used }
    }

    /// When a request could fall due, from `earliest` on.
    fn compute_due_time(
        &self,
        mapping: UnixMapping,
        word: u64,
        earliest: u64,
        permits: u64,
    ) -> u64 {
        let due = self.compute_ready_time(mapping, word, permits).max(earliest);
        if permits <= self.rate.count && mapping.to_unix_time(due) < END { due } else { NEVER }
    }

    /// The wait of a request that does not fit at `now`.
    #[cold]
    #[inline(never)]
    fn compute_wait(&self, word: u64, now: u64, permits: u64) -> u64 {
        match self.compute_due_time(self.wall_clock.load_mapping(now), word, now, permits) {
            NEVER => Denied::FOREVER.wait,
            due => (due - now).max(1),
        }
    }

    /// A request that may wait, or that must not fall due now.
    #[inline(never)]
    fn reserve_later(
        &self,
        observed: &mut ObservedState<'_>,
        now: u64,
        Request { permits, max_wait, not_before, .. }: Request,
        ledger: Option<&mut WindowLedger>,
    ) -> Result<Decision, UpdateError> {
        let (mapping, word) = (self.wall_clock.load_mapping(now), observed.get_value());
        let due = self.compute_due_time(mapping, word, not_before.max(now), permits);
        let delay = match ReadyTime::new(due).check_wait(now, max_wait) {
            Ok(delay) => delay,
            Err(denied) => return Ok(Err(denied)),
        };
        let (current, index) = (self.get_index(mapping, now), self.get_index(mapping, due));
        let closes_window = index > current.max(word >> self.shift);
        if closes_window && ledger.is_none() {
            return Err(UpdateError::NeedsLedger);
        }
        observed.swap_state(word.max(index << self.shift) + permits)?;
        if let Some(WindowLedger(words)) = ledger.filter(|_| closes_window) {
            words.drain(..words.partition_point(|word| word >> self.shift < current));
            words.push(word.max(current << self.shift));
        }
        Ok(Ok(Self::create_reservation(index, observed.get_value(), due, delay)))
    }

    /// Changes the permits that are used in the window of `reservation`, or in the current one.
    /// Returns false if that window has ended, or is not recorded.
    fn adjust_window(
        &self,
        observed: &mut ObservedState<'_>,
        now: u64,
        reservation: Option<Reservation>,
        WindowLedger(words): &mut WindowLedger,
        adjust: impl Fn(u64) -> u64,
    ) -> Result<bool, UpdateError> {
        let mapping = self.wall_clock.load_mapping(now);
        let current = self.get_index(mapping, now);
        // A bucket's untimed grant has no time.
        let reservation = reservation.filter(|reservation| reservation.due & UNTIMED == 0);
        let index =
            reservation.map_or(current, |reservation| self.find_window(mapping, reservation));
        let (newest, used_permits) =
            self.unpack_word(observed.get_value().max(current << self.shift));
        if !(current..=newest).contains(&index) {
            return Ok(false);
        }
        if newest == current {
            return observed.swap_state(self.pack_word(index, adjust(used_permits))).map(|()| true);
        }
        if index < newest {
            let position = words.partition_point(|word| word >> self.shift < index);
            match words.get(position).map(|word| self.unpack_word(*word)) {
                Some((other, used)) if other == index => {
                    words[position] = self.pack_word(index, adjust(used))
                }
                _ if position > 0 => words.insert(position, self.pack_word(index, adjust(0))),
                _ => return Ok(false),
            }
            return Ok(true);
        }
        // A later window that nothing is left in opens the one before it again.
        let (mut word, mut length) = (self.pack_word(index, adjust(used_permits)), words.len());
        while length > 0 && matches!(self.unpack_word(word), (index, 0) if index > current) {
            length -= 1;
            word = words[length];
        }
        observed.swap_state(word)?;
        words.truncate(length);
        Ok(true)
    }
}

impl Algorithm for WindowCounter {
    type State = ();
    type Ledger = WindowLedger;

    #[inline]
    fn create_state(&self, now: u64, origin: Origin) -> (u64, ()) {
        let (time, used_permits) = match origin {
            // The middle of the window, since the time of its end may come from another clock.
            Origin::Key(Debt { permits: permits @ 1.., repaid_at }) if repaid_at > now => {
                (repaid_at.saturating_sub(self.rate.period / 2), permits)
            }
            Origin::Conversion { balance: Balance { permits, at, .. }, .. } => {
                // A window cannot hold back permits that fall due later within it.
                let mapping = self.wall_clock.load_mapping(now);
                let is_early =
                    at > now && self.get_index(mapping, at) == self.get_index(mapping, now);
                (at, self.rate.count.saturating_sub(if is_early { 0 } else { permits }))
            }
            Origin::Saved { state, .. } => {
                let SavedState::FixedWindow { unix_time, used } = *state else {
                    unreachable!("{OTHER_ALGORITHM}")
                };
                return (self.pack_word(self.schedule.get_index(unix_time.min(END)), used), ());
            }
            Origin::Limiter | Origin::Key(_) => return (0, ()),
        };
        let index = self.get_index(self.wall_clock.load_mapping(now), time.max(now));
        (self.pack_word(index, used_permits), ())
    }

    #[inline(always)]
    fn try_reserve(
        &self,
        _: &(),
        observed: &mut ObservedState<'_>,
        Times { now, .. }: Times,
        request: Request,
        ledger: Option<&mut WindowLedger>,
    ) -> Result<Decision, UpdateError> {
        let (mapping, count) = (self.wall_clock.load_mapping(now), self.rate.count);
        let (unix_time, is_held) = mapping.to_present_time(now);
        if request.permits <= count && unix_time < END && request.not_before <= now {
            let (index, end) = self.schedule.get_current(unix_time);
            let position = index << self.shift;
            let start = observed.get_value().max(position);
            if start + request.permits <= position + count {
                observed.swap_state(start + request.permits)?;
                return Ok(Ok(Self::create_reservation(index, start + request.permits, now, 0)));
            }
            if request.max_wait == 0 && start >> self.shift == index && !is_held {
                return Ok(Err(Denied { wait: end - unix_time }));
            }
        }
        if request.max_wait == 0 && request.not_before <= now {
            return Ok(Err(Denied {
                wait: self.compute_wait(observed.get_value(), now, request.permits),
            }));
        }
        self.reserve_later(observed, now, request, ledger)
    }

    /// An overrun stays in its grant's window, and is forgotten with it.
    fn add_charge(
        &self,
        _: &(),
        observed: &mut ObservedState<'_>,
        Times { now, .. }: Times,
        Charge { permits, reservation }: Charge,
        ledger: &mut WindowLedger,
    ) -> Result<u64, UpdateError> {
        self.adjust_window(observed, now, reservation, ledger, |used| {
            used.saturating_add(permits)
        })?;
        Ok(permits)
    }

    fn refund_charge(
        &self,
        _: &(),
        observed: &mut ObservedState<'_>,
        now: u64,
        Refund { reservation, returned_permits, .. }: Refund,
        ledger: &mut WindowLedger,
        _: &dyn Fn() -> u64,
    ) -> Result<RefundOutcome, UpdateError> {
        // A count that has saturated has lost track of its charges.
        let max_permits = self.pack_word(0, u64::MAX);
        let lower = |used: u64| {
            if used == max_permits && used > self.rate.count {
                used
            } else {
                used.saturating_sub(returned_permits)
            }
        };
        let is_restored = self.adjust_window(observed, now, Some(reservation), ledger, lower)?;
        Ok(if is_restored { RefundOutcome::Restored } else { RefundOutcome::Unchanged })
    }

    fn get_ready_time(
        &self,
        _: &(),
        word: u64,
        now: u64,
        queued_permits: u64,
        permits: u64,
    ) -> ReadyTime {
        if permits > self.rate.count {
            return ReadyTime::new(NEVER);
        }
        let mapping = self.wall_clock.load_mapping(now);
        let word = if queued_permits == 0 { word } else { word.max(self.get_position(now)) };
        ReadyTime::new(self.compute_ready_time(
            mapping,
            word,
            queued_permits.saturating_add(permits),
        ))
    }

    #[inline(always)]
    fn fits_now(&self, _: &(), word: u64, now: u64, permits: u64) -> bool {
        let (position, count) = (self.get_position(now), self.rate.count);
        permits <= count && word.max(position) + permits <= position + count
    }

    #[inline]
    fn get_status(&self, _: &(), word: u64, now: u64) -> QuotaStatus {
        let (mapping, limit) = (self.wall_clock.load_mapping(now), self.rate.count);
        let position = self.get_index(mapping, now) << self.shift;
        let is_open = mapping.to_unix_time(now) < END;
        let remaining =
            if is_open { limit.saturating_sub(word.saturating_sub(position)) } else { 0 };
        QuotaStatus { now, limit, remaining, reset_at: self.get_reset_time(mapping, word) }
    }

    fn describe_burst(&self) -> (BurstKind, Rate) {
        (BurstKind::Window, self.rate)
    }

    /// Those of the newest window.
    fn count_later_permits(
        &self,
        _: &(),
        word: u64,
        grant: Refund,
        _: &mut WindowLedger,
    ) -> Option<u64> {
        let (reservation, (index, used_permits)) = (grant.reservation, self.unpack_word(word));
        if self.find_window(self.wall_clock.load_mapping(reservation.due), reservation) < index {
            return Some(used_permits);
        }
        let later_permits =
            u64::from(((word << 1) as u32).wrapping_sub(reservation.receipt) & WORD_MASK) >> 1;
        // A refund can have lowered the word below the grant's.
        (reservation.receipt & 1 == 0 && later_permits < used_permits).then_some(later_permits)
    }

    fn get_debt(&self, _: &(), word: u64, now: u64) -> Debt {
        let (mapping, count) = (self.wall_clock.load_mapping(now), self.rate.count);
        // With nothing used, a later window only closes those before it.
        let permits = match self.unpack_word(word) {
            (_, 0) => count,
            (_, used_permits) => used_permits,
        };
        Debt { permits, repaid_at: self.get_reset_time(mapping, word) }
    }

    fn get_balance(&self, _: &(), word: u64, now: u64) -> Balance {
        let (mapping, count) = (self.wall_clock.load_mapping(now), self.rate.count);
        let (index, used_permits) = self.unpack_word(word.max(self.get_position(now)));
        let at = self.get_start_time(mapping, index).max(now);
        Balance { permits: count.saturating_sub(used_permits), at, used_permits }
    }

    fn save_state(
        &self,
        _: &(),
        observed: &ObservedState<'_>,
        now: u64,
    ) -> Result<SavedState, UpdateError> {
        Ok(self.save_word(observed.get_value(), now))
    }

    /// The permits that are used stay used, in the window that then holds them.
    fn migrate_state(&self, _: &(), word: u64, now: u64, next: &Self, _: Edit) -> (u64, ()) {
        if self.keeps_grants(next) {
            return (word, ());
        }
        let Balance { at, used_permits, .. } = self.get_balance(&(), word, now);
        (next.pack_word(next.get_index(next.wall_clock.load_mapping(now), at), used_permits), ())
    }

    #[inline]
    fn keeps_grants(&self, next: &Self) -> bool {
        self.schedule == next.schedule
    }

    fn record_change(&self, ledger: &mut WindowLedger, change: Change) {
        if !change.keeps_grants {
            *ledger = WindowLedger::EMPTY;
        }
    }

    #[inline(always)]
    fn bind_clock(self, get_wall_clock: impl FnOnce() -> WallClock) -> Self {
        Self { wall_clock: get_wall_clock(), ..self }
    }

    #[inline(always)]
    fn as_inline(&self) -> Option<InlineAlgorithm<'_>> {
        Some(InlineAlgorithm::FixedWindow(self))
    }
}
