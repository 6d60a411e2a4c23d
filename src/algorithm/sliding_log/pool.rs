//! The pool of batches, and how one is appended without a lock.
//!
//! Claiming an entry and then writing it would leave a gap in which another thread reads the old
//! one. So the newest batch is not in the pool at all, but in the word.
//!
//! - A grant with the same expiry moves the word's cursor with one swap.
//! - A grant with a later expiry seals the batch, writes it to the entry at `head`, advances `head`,
//!   and swaps in a new batch. Any thread that loads a sealed word does the same, so none waits.
//! - Only sealed batches are written, and both fields of an entry grow from cycle to cycle. Each
//!   write is a `fetch_max`, so a repeated or late one changes nothing.
//!
//! A grant's swap proves that the word was current, and a refusal validates its read to prove the
//! same. Indices never wrap. The entry at `head` may be half written, so the oldest that is read is
//! the *base*, one past it in the cycle before. That stands for all earlier batches. A batch is only
//! opened if the base will then have expired, and otherwise the pool migrates to a larger one.

use alloc::{boxed::Box, vec};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::allowance::Allowance;
use super::credits::{Credits, get_circular};
use super::layout::{Layout, OPEN};
use crate::rate::Rate;
use crate::state::{ObservedState, UpdateError};
use crate::sync::{AtomicU64, CAN_MIGRATE, UnorderedU64};

/// The base, and the entry that is written next.
const UNUSED_ENTRY_COUNT: u64 = 2;

/// The entries that a key starts with.
const MIN_CAPACITY: u64 = 8;

/// Permits that share an expiry time.
#[derive(Clone, Copy)]
pub struct Batch {
    pub permits: u64,
    pub expires_at: u64,
}

/// When a request fits under the count.
pub(super) struct Fit {
    /// If that is not after now, it may be any time up to now.
    pub time: u64,
    /// At least this many more permits fit then.
    pub spare_permits: u64,
}

pub(super) struct Entry {
    /// The batch's sealed word.
    pub word: AtomicU64,
    pub total: AtomicU64,
}

pub struct Pool {
    /// The index of the word's batch, until that has been written.
    head: AtomicU64,
    /// Where the last search ended. Any value is safe, so every access is relaxed.
    hint: UnorderedU64,
    pub(super) allowance: Allowance,
    /// A power of two of them.
    entries: Box<[Entry]>,
    pub(super) credits: Credits,
    pub(super) layout: Layout,
    /// No request passes earlier. Batches that migrations have dropped had expired by then, and so
    /// has the part of an overrun that no batch records. It guards no other data, so it is relaxed.
    pub(super) min_due: AtomicU64,
    /// The end of that part of an overrun, which a larger count would otherwise forgive. The
    /// overrun's swap of the word releases it to the migration.
    pub(super) debt_end: AtomicU64,
    /// Grants that fell due earlier may be in the dropped batches, and are not refunded.
    pub(super) min_refundable_due: u64,
    /// The longest period that this limit has had. Migrations keep history for that long.
    pub(super) retention: u64,
    pub(super) is_key: bool,
}

impl Pool {
    /// A pool that holds `batches`, and its word. A limiter's has room for whatever decisions add.
    pub(super) fn new(rate: Rate, now: u64, batches: &[Batch], is_key: bool) -> (u64, Self) {
        let Rate { count, period } = rate;
        let last_expires_at = batches.last().map_or(0, |batch| batch.expires_at);
        let layout = Layout::new(rate, now, last_expires_at);
        // The spare entries are for reservations, and for batches that refunds have emptied.
        let (tick_count, spare_count) = (period / layout.tick + 2, 16 + count / 64);
        let reserved_count = match is_key {
            true => count.min(MIN_CAPACITY - UNUSED_ENTRY_COUNT),
            false => (count + spare_count).min(tick_count + 16),
        };
        let batch_count = batches.len() as u64;
        let capacity = (reserved_count.max(batch_count + batch_count / 4 + 1) + UNUSED_ENTRY_COUNT)
            .next_power_of_two();

        // From zeroed memory, so that the pages of a large pool are not touched.
        let mut fields = vec![[0; 2]; capacity as usize];
        let (mut word, mut total) = (0, 0);
        for (fields, batch) in fields.iter_mut().zip(batches) {
            total += batch.permits;
            let expires_at = batch.expires_at.min(layout.last_due + period);
            word = layout.pack_word(layout.round_to_expiry(expires_at), total);
            *fields = [word, total];
        }
        let create_entry = |[word, total]: [u64; 2]| Entry {
            word: AtomicU64::new(word),
            total: AtomicU64::new(total),
        };
        let can_fill_up = CAN_MIGRATE && !is_key && capacity < tick_count + 16;
        let pool = Self {
            head: AtomicU64::new(capacity + batch_count),
            hint: UnorderedU64::new(0),
            allowance: Allowance::new(),
            entries: fields.into_iter().map(create_entry).collect(),
            credits: Credits::new(capacity, can_fill_up.then_some(spare_count / 2)),
            layout,
            min_due: AtomicU64::new(0),
            debt_end: AtomicU64::new(0),
            min_refundable_due: 0,
            retention: period,
            is_key,
        };
        (word, pool)
    }

    /// Also the index of the first batch.
    pub(super) fn get_capacity(&self) -> u64 {
        self.entries.len() as u64
    }

    pub(super) fn get_heap_bytes(&self) -> usize {
        size_of_val(&*self.entries) + self.credits.get_heap_bytes()
    }

    #[inline(always)]
    pub(super) fn get_entry(&self, index: u64) -> &Entry {
        get_circular(&self.entries, index)
    }

    #[inline(always)]
    pub(super) fn load_snapshot(&self, word: u64) -> Snapshot<'_> {
        // Pairs with the swap in `seal_batch`: the entries before it are visible.
        let (head, entries) = (self.head.load(Acquire), &*self.entries);
        let last = get_circular(entries, head - 1);
        // Like every load of an entry, these pair with the writes in `seal_batch`: an entry that is
        // newer than this snapshot fails `validate_read`.
        let (last_word, last_total) = (last.word.load(Acquire), last.total.load(Acquire));
        let newest_permits = self.layout.get_batch_length(word, last_word);
        Snapshot {
            pool: self,
            entries,
            word,
            head,
            last_word,
            newest_permits,
            total: last_total + newest_permits,
        }
    }

    /// Seals the word's batch and writes it to the pool, or completes another thread's doing so.
    /// Returns the index of the next batch.
    #[inline(always)]
    pub(super) fn seal_batch(&self, observed: &mut ObservedState<'_>) -> Result<u64, UpdateError> {
        if observed.get_value() & OPEN != 0 {
            observed.swap_state(observed.get_value() & !OPEN)?;
        }
        // Loaded again: until the seal, refunds could move the start of the batch.
        let Snapshot { word, head, newest_permits, total, .. } =
            self.load_snapshot(observed.get_value());
        if newest_permits == 0 {
            return Ok(head);
        }
        observed.validate_read()?;
        // Once `head` has moved, a refund may have raised the total that this one is based on.
        if self.head.load(Relaxed) != head {
            return Err(UpdateError::Conflict);
        }
        let entry = self.get_entry(head);
        entry.word.fetch_max(word, Release);
        entry.total.fetch_max(total, Release);
        // A failure means that another thread has finished. The swap of the word that follows then
        // releases this thread's own writes.
        let _ = self.head.compare_exchange(head, head + 1, Release, Relaxed);
        Ok(head + 1)
    }

    /// Adds `permits` that fall due at `due`, unless that is beyond the word's range.
    #[inline(always)]
    pub(super) fn add_permits(
        &self,
        observed: &mut ObservedState<'_>,
        permits: u64,
        due: u64,
        period: u64,
        now: u64,
    ) -> Result<bool, UpdateError> {
        let (layout, word) = (&self.layout, observed.get_value());
        let credited_at = self.credits.get_last_time();
        let (due, mut expiry) = (due.max(credited_at), layout.unpack_expiry(word));
        if word & OPEN == 0 || due.saturating_add(period) > layout.get_expiry_time(word) {
            if due > layout.last_due {
                observed.validate_read()?;
                let should_move =
                    due <= layout.end && layout.should_move_origin(now.max(credited_at));
                return if should_move { Err(UpdateError::NeedsMigration) } else { Ok(false) };
            }
            let index = self.seal_batch(observed)?;
            let base = self.get_entry(index + UNUSED_ENTRY_COUNT).word.load(Acquire);
            if CAN_MIGRATE && base != 0 && layout.get_expiry_time(base) > now {
                observed.validate_read()?;
                return Err(UpdateError::NeedsMigration);
            }
            expiry = expiry.max(layout.round_to_expiry(due + period));
            if !CAN_MIGRATE {
                // The base may be live. That only delays requests, and the expiry must pass it for
                // the entry to grow.
                expiry = expiry.max(layout.unpack_expiry(base) + 1);
                if expiry > layout.round_to_expiry(layout.last_due + period) {
                    return observed.validate_read().map(|()| false);
                }
            }
        }
        observed.swap_state(layout.advance_word(word, expiry, permits)).map(|()| true)
    }

    /// The general case of [`Snapshot::find_fit`]. It takes scalars, so that the snapshot of a
    /// fast path can stay in registers.
    #[inline(never)]
    fn find_fit_time(&self, word: u64, min_total: u64, now: u64) -> u64 {
        let snapshot = self.load_snapshot(word);
        let index =
            snapshot.find_first(|index| snapshot.get_total(index) >= min_total).min(snapshot.head);
        let fit_time = snapshot.get_expiry_time(index);
        // Of the batches that serve, the newest that has expired will do so for longest.
        let hint =
            if fit_time > now { index } else { snapshot.find_first_live(now).saturating_sub(1) };
        self.hint.store(hint, Relaxed);
        fit_time
    }
}

/// The pool as one value of the word describes it. The word's batch has the index `head`. If the
/// word has changed, the results are arbitrary, and the caller's validation discards them.
pub(super) struct Snapshot<'a> {
    pub pool: &'a Pool,
    /// A copy, which no atomic load makes the compiler read again.
    entries: &'a [Entry],
    word: u64,
    pub head: u64,
    /// The word of the entry before `head`.
    pub last_word: u64,
    /// The permits of the word's batch, or 0 if that has been written.
    pub newest_permits: u64,
    total: u64,
}

impl Snapshot<'_> {
    #[inline(always)]
    pub fn get_base(&self) -> u64 {
        self.head + 1 - self.entries.len() as u64
    }

    #[inline(always)]
    fn get_hint(&self) -> u64 {
        self.pool.hint.load(Relaxed).max(self.get_base())
    }

    #[inline(always)]
    pub fn get_word(&self, index: u64) -> u64 {
        if index < self.head {
            get_circular(self.entries, index).word.load(Acquire)
        } else {
            self.word
        }
    }

    #[inline(always)]
    pub fn get_expiry_time(&self, index: u64) -> u64 {
        self.pool.layout.get_expiry_time(self.get_word(index))
    }

    /// The newest total, less the permits that are kept in the batches after `index`.
    #[inline(always)]
    pub fn get_total(&self, index: u64) -> u64 {
        match index < self.head {
            true => {
                get_circular(self.entries, index).total.load(Acquire)
                    + self.pool.credits.get_credit(index)
            }
            false => self.total,
        }
    }

    pub fn get_batch(&self, index: u64) -> Batch {
        let permits = self.get_total(index).saturating_sub(self.get_total(index - 1));
        Batch { permits, expires_at: self.get_expiry_time(index) }
    }

    /// The first index from the base to `head` that satisfies `predicate`, as all later ones do, or
    /// the one after. The search gallops up from the hint, or from the base if it is before that.
    #[inline]
    pub fn find_first(&self, predicate: impl Fn(u64) -> bool) -> u64 {
        let hint = self.get_hint().min(self.head);
        let (mut start, mut end) =
            if predicate(hint) { (self.get_base(), hint) } else { (hint + 1, self.head + 1) };
        let mut step = if start > hint { 0 } else { end - start };
        while start < end {
            let index = (start + step).min(start.midpoint(end));
            if predicate(index) {
                end = index
            } else {
                start = index + 1
            }
            step = (4 * step + 1).min(end - start);
        }
        start
    }

    pub fn find_first_live(&self, now: u64) -> u64 {
        self.find_first(|index| self.get_expiry_time(index) > now)
    }

    #[inline(always)]
    pub fn find_fit(&self, permits: u64, count: u64, now: u64) -> Fit {
        let (next_total, hint) = (self.total + permits, self.get_hint());
        let (mut time, max_total) = (self.get_expiry_time(hint), self.get_total(hint) + count);
        let mut spare_permits = max_total.wrapping_sub(next_total);
        let is_first = || hint == self.get_base() || self.get_total(hint - 1) + count < next_total;
        if max_total < next_total || time > now && !is_first() {
            (time, spare_permits) =
                (self.pool.find_fit_time(self.word, next_total.saturating_sub(count), now), 0);
        }
        Fit { time: time.max(self.pool.min_due.load(Relaxed)), spare_permits }
    }

    /// The permits that have not expired at `now`. `None` if some that no batch records have not either.
    pub fn count_live(&self, now: u64) -> Option<u64> {
        let last_expired = self.find_first_live(now) - 1;
        (last_expired >= self.get_base() && self.pool.min_due.load(Relaxed) <= now)
            .then(|| self.total.saturating_sub(self.get_total(last_expired)))
    }

    /// When the last permits expire.
    pub fn get_last_expiry(&self) -> u64 {
        let index = match self.newest_permits {
            0 => self.find_first(|index| self.get_total(index) >= self.total),
            _ => self.head,
        };
        self.get_expiry_time(index).max(self.pool.min_due.load(Relaxed))
    }
}
