//! The sliding window: a circular pool with one expiry time per permit, in the order granted.
//!
//! A request for `n` permits passes when the permit `count - n + 1` slots from the newest has
//! expired. Claiming a slot and then writing it would leave a gap in which another thread reads
//! the old expiry, so the newest permits are not in the slots at all. They form the *batch*: the
//! word holds their shared expiry, the cursor and [`SEALED`], and `written` holds where they start.
//!
//! - A grant with the same expiry, or a refund within the batch, moves the cursor with one swap.
//! - A grant with a later expiry seals the batch, writes it to the slots, advances `written`, and
//!   swaps in a new batch. Any thread that loads a sealed word does the same, so none waits.
//! - Only sealed batches are written, and a slot's expiry grows from cycle to cycle. The write is a
//!   `fetch_max`, so a repeated or late one changes nothing.
//!
//! So each value of the word determines every permit's expiry. A grant's swap proves that the word
//! was current, and a refusal validates its read to prove the same. Any other change, such as
//! removing an older grant or resizing the pool, is a migration.

mod migration;

use alloc::{boxed::Box, vec};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{
    Algorithm, Balance, Debt, Decision, Edit, HORIZON, Origin, QuotaStatus, ReadyTime, Refund,
    RefundOutcome, Request, Reservation, Times,
};
use crate::outcome::{Denied, NEVER};
use crate::rate::Rate;
use crate::state::{ObservedState, UpdateError};
use crate::sync::AtomicU64;

/// The word's lowest bit. A grant that starts a new batch sets it, and clears it with the swap
/// that installs that batch. While it is set, the batch cannot change.
const SEALED: u64 = 1;

/// A batch is written a block at a time where it can be: the last slot of an aligned block then
/// stands for all of it. A slot holds its expiry above an index into this table.
const BLOCK_SIZES: [u64; 3] = [1, 32, 1_024];
const BLOCK_BITS: u32 = 2;

/// The largest count, which takes 32 MiB.
pub const MAX_COUNT: u64 = 1 << 22;
/// The slots that a key starts with.
const MIN_CAPACITY: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlidingLog {
    pub rate: Rate,
}

pub struct Ring {
    /// The last sealed word whose batch is wholly in the slots. The batch starts at its cursor.
    written: AtomicU64,
    /// Fewer than the count while a key has used little, and more after the count was lowered.
    /// While there are fewer, only expired permits are overwritten.
    slots: Box<[AtomicU64]>,
    /// Nanoseconds per unit of expiry.
    tick: u64,
    /// The last time at which permits can fall due.
    end: u64,
    /// The longest period that this limit has had. Migrations keep history for that long.
    retention: u64,
    /// Permits that migrations have dropped had expired by this time. A request that is decided as
    /// of an earlier one would find their slots free.
    min_due: u64,
    /// Grants that fell due earlier may have left the pool, and are not refunded.
    min_refundable_due: u64,
    /// A reservation overwrites permits that are live until it falls due. Those that were
    /// overwritten before the last migration expire by this time.
    overwritten_until: u64,
    /// The word is the batch's expiry, then the cursor, then [`SEALED`].
    expiry_shift: u32,
    grows_on_demand: bool,
}

/// Permits that share an expiry time.
#[derive(Clone, Copy)]
struct Batch {
    permits: u64,
    expires_at: u64,
}

/// The pool as one value of the word describes it.
struct Snapshot<'a> {
    ring: &'a Ring,
    /// The slot of the oldest permit.
    cursor: u64,
    batch: Batch,
}

impl Snapshot<'_> {
    /// When the permit with `rank` older permits in the pool expires.
    #[inline(always)]
    fn get_expiry(&self, rank: u64) -> u64 {
        if rank + self.batch.permits >= self.ring.get_capacity() {
            return self.batch.expires_at;
        }
        let index = self.ring.advance_cursor(self.cursor, rank);
        let mut expiry = 0;
        for (level, size) in BLOCK_SIZES.into_iter().enumerate() {
            let Some(slot) = self.ring.slots.get((index | (size - 1)) as usize) else { break };
            // Pairs with `write_slots`: an expiry newer than this snapshot fails `validate_read`.
            let slot = slot.load(Acquire);
            if slot % (1 << BLOCK_BITS) >= level as u64 {
                expiry = expiry.max(slot >> BLOCK_BITS);
            }
        }
        expiry * self.ring.tick
    }

    /// When `permits` fit under `count`.
    #[inline(always)]
    fn get_fit_time(&self, permits: u64, count: u64) -> u64 {
        let rank = (permits - 1 + self.ring.get_capacity()).checked_sub(count);
        rank.map_or(0, |rank| self.get_expiry(rank)).max(self.ring.min_due)
    }

    /// How many of the oldest `bound` permits have expired at `time`. The search gallops down from
    /// `bound`, so it is logarithmic in the permits that have not.
    fn count_expired(&self, time: u64, mut bound: u64) -> u64 {
        let (mut expired_count, mut step) = (0, 1);
        while expired_count < bound {
            let rank = bound.saturating_sub(step).max(expired_count.midpoint(bound));
            if self.get_expiry(rank) <= time {
                expired_count = rank + 1
            } else {
                bound = rank
            }
            step = step.saturating_mul(4);
        }
        expired_count
    }

    fn count_live(&self, now: u64) -> u64 {
        let capacity = self.ring.get_capacity();
        capacity - self.count_expired(now, capacity)
    }
}

impl Ring {
    /// A pool of `capacity` slots whose newest permits are `batches`, which must fit, and its word.
    fn new(rate: Rate, capacity: u64, batches: &[Batch], grows_on_demand: bool) -> (u64, Self) {
        let cursor_bits = u64::BITS - (capacity.max(rate.count) - 1).leading_zeros();
        let expiry_shift = (cursor_bits + 1).max(BLOCK_BITS);
        let last_expiry = u64::MAX >> 1 >> expiry_shift;
        // The finest tick of 1, 2, 5, 10, 20 and so on that reaches the horizon.
        let (mut tick, mut step) = (1, 0);
        while last_expiry * tick < HORIZON + rate.period {
            tick = if step % 3 == 1 { tick * 5 / 2 } else { tick * 2 };
            step += 1;
        }
        let to_ticks = |batch: &Batch| batch.expires_at.div_ceil(tick).min(last_expiry);
        let word = batches.last().map_or(0, to_ticks) << expiry_shift | SEALED;
        let ring = Self {
            written: AtomicU64::new(word),
            // From zeroed memory, so that the pages of a large pool are not touched.
            slots: vec![0; capacity as usize].into_iter().map(AtomicU64::new).collect(),
            tick,
            end: last_expiry * tick - rate.period,
            retention: rate.period,
            min_due: 0,
            min_refundable_due: 0,
            overwritten_until: 0,
            expiry_shift,
            grows_on_demand,
        };
        let mut index = capacity - batches.iter().map(|batch| batch.permits).sum::<u64>();
        for batch in batches {
            ring.write_slots(index, batch.permits, to_ticks(batch));
            index += batch.permits;
        }
        (word, ring)
    }

    #[inline(always)]
    fn get_capacity(&self) -> u64 {
        self.slots.len() as u64
    }

    #[inline(always)]
    fn pack_word(&self, expiry: u64, cursor: u64) -> u64 {
        debug_assert!(cursor < self.get_capacity());
        expiry << self.expiry_shift | cursor << 1
    }

    #[inline(always)]
    fn unpack_expiry(&self, word: u64) -> u64 {
        word >> self.expiry_shift
    }

    #[inline(always)]
    fn unpack_cursor(&self, word: u64) -> u64 {
        (word & !(u64::MAX << self.expiry_shift)) >> 1
    }

    #[inline(always)]
    fn advance_cursor(&self, cursor: u64, steps: u64) -> u64 {
        debug_assert!(steps <= self.get_capacity());
        let moved = cursor + steps;
        if moved >= self.get_capacity() { moved - self.get_capacity() } else { moved }
    }

    /// An unwritten batch has at least one permit, so equal cursors mean a whole cycle.
    #[inline(always)]
    fn get_batch_length(&self, word: u64, written: u64) -> u64 {
        if word == written {
            return 0;
        }
        let steps = self.get_capacity() - 1 - self.unpack_cursor(written);
        self.advance_cursor(self.unpack_cursor(word), steps) + 1
    }

    #[inline(always)]
    fn load_snapshot(&self, word: u64) -> Snapshot<'_> {
        // Pairs with the swap in `seal_batch`: the slots up to there are visible.
        let permits = self.get_batch_length(word, self.written.load(Acquire));
        let batch = Batch { permits, expires_at: self.unpack_expiry(word) * self.tick };
        Snapshot { ring: self, cursor: self.unpack_cursor(word), batch }
    }

    #[inline(always)]
    fn write_slots(&self, mut index: u64, mut permits: u64, expiry: u64) {
        while permits > 0 {
            let length = permits.min(self.get_capacity() - index);
            let fits_block = |level: usize| {
                BLOCK_SIZES[level] <= length && index.is_multiple_of(BLOCK_SIZES[level])
            };
            let level = if fits_block(1) { 1 + usize::from(fits_block(2)) } else { 0 };
            let size = BLOCK_SIZES[level];
            // Pairs with the load in `get_expiry`.
            self.slots[(index + size - 1) as usize]
                .fetch_max(expiry << BLOCK_BITS | level as u64, Release);
            index = self.advance_cursor(index, size);
            permits -= size;
        }
    }

    /// Seals the batch and writes it to the slots, or completes another thread's doing so.
    #[inline(always)]
    fn seal_batch(&self, observed: &mut ObservedState<'_>) -> Result<(), UpdateError> {
        if observed.get_value() & SEALED == 0 {
            observed.swap_state(observed.get_value() | SEALED)?;
        }
        // Loaded again: until the seal, refunds could move the start of the batch.
        let (sealed, written) = (observed.get_value(), self.written.load(Acquire));
        if written != sealed {
            observed.validate_read()?;
            let permits = self.get_batch_length(sealed, written);
            self.write_slots(self.unpack_cursor(written), permits, self.unpack_expiry(sealed));
            // No sealed value recurs, so this fails only if another thread has finished. The swap
            // of the word that follows then releases this thread's own writes.
            let _ = self.written.compare_exchange(written, sealed, Release, Relaxed);
        }
        Ok(())
    }

    #[inline(always)]
    fn check_end(&self, ready_at: u64) -> ReadyTime {
        ReadyTime::new(if ready_at > self.end { NEVER } else { ready_at })
    }
}

impl SlidingLog {
    /// The slots for a key that holds `permits`, with room to double them.
    fn get_key_capacity(&self, permits: u64) -> u64 {
        (permits * 2).max(MIN_CAPACITY).min(self.rate.count).max(permits)
    }
}

impl Algorithm for SlidingLog {
    type State = Ring;
    type Ledger = ();

    fn create_state(&self, now: u64, origin: Origin) -> (u64, Ring) {
        let debt = match origin {
            Origin::Limiter => return Ring::new(self.rate, self.rate.count, &[], false),
            Origin::Conversion { balance, is_key } => {
                return self.convert_balance(balance, now, is_key);
            }
            Origin::Key(debt) => debt,
        };
        let permits = if debt.repaid_at > now { debt.permits.min(self.rate.count) } else { 0 };
        let batch = Batch { permits, expires_at: debt.repaid_at };
        Ring::new(self.rate, self.get_key_capacity(permits), &[batch], true)
    }

    #[inline(always)]
    fn try_reserve(
        &self,
        ring: &Ring,
        observed: &mut ObservedState<'_>,
        Times { now, .. }: Times,
        Request { permits, max_wait, not_before, .. }: Request,
        _: Option<&mut ()>,
    ) -> Result<Decision, UpdateError> {
        let Rate { count, period } = self.rate;
        if permits > count {
            return Ok(Err(Denied::FOREVER));
        }
        let snapshot = ring.load_snapshot(observed.get_value());
        let ready_at = snapshot.get_fit_time(permits, count).max(not_before).max(now);
        let delay = match ring.check_end(ready_at).check_wait(now, max_wait) {
            Ok(delay) => delay,
            Err(denied) => return observed.validate_read().map(|()| Err(denied)),
        };
        let capacity = ring.get_capacity();
        if capacity < count && (permits > capacity || snapshot.get_expiry(permits - 1) > now) {
            observed.validate_read()?;
            return Err(UpdateError::NeedsCapacity(permits));
        }
        let mut expiry = ring.unpack_expiry(observed.get_value());
        if observed.get_value() & SEALED != 0 || ready_at + period > snapshot.batch.expires_at {
            ring.seal_batch(observed)?;
            expiry = expiry.max((ready_at + period).div_ceil(ring.tick));
        }
        observed
            .swap_state(ring.pack_word(expiry, ring.advance_cursor(snapshot.cursor, permits)))?;
        Ok(Ok(Reservation { due: ready_at, delay, receipt: 0 }))
    }

    /// What fits is charged now, and the rest as reservations that fall due when it does.
    fn add_charge(
        &self,
        ring: &Ring,
        observed: &mut ObservedState<'_>,
        times: Times,
        permits: u64,
    ) -> Result<u64, UpdateError> {
        let (word, count) = (observed.get_value(), self.rate.count);
        let charged_permits = match self.get_status(ring, word, times.now).remaining {
            0 if permits > count => permits - permits % count,
            0 => permits,
            remaining => remaining.min(permits),
        };
        // Of whole cycles, only the last one needs to be recorded.
        let last_permits = charged_permits.min(count);
        let earlier_permits = charged_permits - last_permits;
        let due =
            self.get_ready_time(ring, word, times.now, earlier_permits, last_permits).ready_at;
        let request =
            Request { not_before: due.min(ring.end), ..Request::new(last_permits, NEVER) };
        let decision = self.try_reserve(ring, observed, times, request, None)?;
        Ok(if decision.is_ok() { charged_permits } else { permits })
    }

    fn refund_charge(
        &self,
        ring: &Ring,
        observed: &mut ObservedState<'_>,
        now: u64,
        Refund { reservation: Reservation { due, .. }, returned_permits, .. }: Refund,
        _: &mut (),
        _: &dyn Fn() -> u64,
    ) -> Result<RefundOutcome, UpdateError> {
        let (word, written) = (observed.get_value(), ring.written.load(Acquire));
        let expires_at = due.saturating_add(self.rate.period);
        let kept_permits = ring.get_batch_length(word, written).checked_sub(returned_permits);
        // Permits with one expiry are interchangeable, so any in the open batch can be removed.
        // That does not hold for a reservation whose slots still stand for overwritten permits.
        let is_in_batch = word & SEALED == 0
            && ring.unpack_expiry(word) == expires_at.div_ceil(ring.tick)
            && ring.overwritten_until.min(due) <= now;
        match kept_permits.filter(|_| is_in_batch) {
            Some(0) => observed.swap_state(written)?,
            Some(_) => {
                let steps = ring.get_capacity() - returned_permits;
                let cursor = ring.advance_cursor(ring.unpack_cursor(word), steps);
                observed.swap_state(ring.pack_word(ring.unpack_expiry(word), cursor))?;
            }
            None if due.saturating_add(ring.retention) <= now || due < ring.min_refundable_due => {
                return Ok(RefundOutcome::Unchanged);
            }
            None => {
                let edit = Edit::RemovePermits { due, permits: returned_permits };
                return observed.validate_read().map(|()| RefundOutcome::NeedsMigration(edit));
            }
        }
        Ok(RefundOutcome::Restored)
    }

    #[inline]
    fn get_ready_time(
        &self,
        ring: &Ring,
        word: u64,
        now: u64,
        queued_permits: u64,
        permits: u64,
    ) -> ReadyTime {
        let Rate { count, period } = self.rate;
        if permits > count {
            return ReadyTime::new(NEVER);
        }
        let rank = queued_permits.saturating_add(permits - 1);
        let (cycle_count, rank) =
            if rank < count { (0, rank) } else { (rank / count, rank % count) };
        let first_cycle = ring.load_snapshot(word).get_fit_time(rank + 1, count).max(now);
        ring.check_end(first_cycle.saturating_add(cycle_count.saturating_mul(period)))
    }

    fn get_status(&self, ring: &Ring, word: u64, now: u64) -> QuotaStatus {
        let (snapshot, limit) = (ring.load_snapshot(word), self.rate.count);
        let remaining =
            if now > ring.end { 0 } else { limit.saturating_sub(snapshot.count_live(now)) };
        QuotaStatus { now, limit, remaining, reset_at: snapshot.batch.expires_at }
    }

    fn get_debt(&self, ring: &Ring, word: u64, now: u64, paused_until: u64) -> Debt {
        let snapshot = ring.load_snapshot(word);
        let debt = Debt { permits: snapshot.count_live(now), repaid_at: snapshot.batch.expires_at };
        debt.merge_with(Debt { permits: self.rate.count, repaid_at: paused_until }, now)
    }

    fn get_balance(&self, ring: &Ring, word: u64, now: u64) -> Balance {
        let QuotaStatus { limit, remaining, reset_at, .. } = self.get_status(ring, word, now);
        // Expiries are rounded up to a tick.
        let last_due = reset_at.saturating_sub(self.rate.period + ring.tick - 1);
        let at = if remaining == 0 { last_due.max(now) } else { now };
        Balance { permits: remaining, at, used_permits: limit - remaining }
    }

    fn migrate_state(
        &self,
        ring: &Ring,
        word: u64,
        now: u64,
        next: &Self,
        edit: Edit,
    ) -> (u64, Ring) {
        self.migrate_ring(ring, word, now, next, edit)
    }

    fn get_heap_bytes(ring: &Ring) -> usize {
        size_of_val(&*ring.slots)
    }
}
