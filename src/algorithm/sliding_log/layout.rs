//! A window's word: the newest batch's expiry in ticks, then a cursor, then [`OPEN`].
//!
//! The cursor is the total of all permits, modulo a power of two that is at least the count. The
//! larger the count, the fewer bits are left for the expiry, and the coarser the tick. Where even
//! the coarsest tick does not reach the horizon, expiries count from an origin that migrations move.

use crate::algorithm::{HORIZON, ReadyTime};
use crate::outcome::NEVER;
use crate::rate::Rate;
use crate::sync::CAN_MIGRATE;

/// The word's lowest bit. Without it the batch is *sealed*, and cannot change.
pub const OPEN: u64 = 1;

/// It leaves 22 bits for the expiry, which is over 1,600 periods.
pub const MAX_COUNT: u64 = 1 << 40;

/// Up to this count a tick divides a millisecond, and above it is at most this fraction of the period.
const MAX_FINE_COUNT: u64 = 1 << 22;
const MILLISECOND: u64 = 1_000_000;
const MIN_TICKS_PER_PERIOD: u64 = 1_000;

/// A larger count takes a coarser tick where it may, so that its pool has about this many entries.
const PREFERRED_BATCH_COUNT: u64 = 30_000;

const MAX_RANGE: u64 = 1 << 62;

#[derive(Clone, Copy)]
pub struct Layout {
    /// Nanoseconds per unit of expiry.
    pub tick: u64,
    /// The time of expiry 0.
    origin: u64,
    /// The last due time whose expiry fits in the word.
    pub last_due: u64,
    /// The last time at which permits can fall due. It is past `last_due` if the origin can move.
    pub end: u64,
    /// The bits below the expiry.
    cursor_mask: u64,
    expiry_shift: u32,
}

impl Layout {
    /// A layout that can hold the expiries from `now` to `last_expires_at`, with a coarser tick if need be.
    pub fn new(Rate { count, period }: Rate, now: u64, last_expires_at: u64) -> Self {
        let (now, last_expires_at) = (now.min(2 * HORIZON), last_expires_at.min(MAX_RANGE / 8 * 7));
        let expiry_shift = u64::BITS - (count - 1).leading_zeros() + 1;
        // Whole ticks, and few enough that no sum of times overflows.
        let get_range = |tick: u64| (u64::MAX >> 1 >> expiry_shift).min(MAX_RANGE / tick) * tick;
        let max_tick =
            if count <= MAX_FINE_COUNT { MILLISECOND } else { period / MIN_TICKS_PER_PERIOD };
        let min_tick =
            if count > PREFERRED_BATCH_COUNT { period / PREFERRED_BATCH_COUNT } else { 0 };
        // The ticks are 1, 2, 5, 10, 20 and so on.
        let (mut tick, mut step) = (1, 0);
        let is_movable = loop {
            let next = if step % 3 == 1 { tick * 5 / 2 } else { tick * 2 };
            let is_short = get_range(tick) < (HORIZON + period).max(last_expires_at);
            let can_move = CAN_MIGRATE && last_expires_at <= now + get_range(tick) / 3;
            let is_coarsest = next > max_tick && (can_move || !is_short);
            if is_coarsest || !is_short && tick >= min_tick {
                break is_short;
            }
            (tick, step) = (next, step + 1);
        };
        let range = get_range(tick);
        let origin =
            if is_movable { (now + period).saturating_sub(range / 2) / tick * tick } else { 0 };
        let last_due = origin + range - period;
        Self {
            tick,
            origin,
            last_due,
            end: if is_movable { last_due.max(2 * HORIZON) } else { last_due },
            cursor_mask: !(u64::MAX << expiry_shift),
            expiry_shift,
        }
    }

    #[inline(always)]
    pub fn pack_word(&self, expiry: u64, total: u64) -> u64 {
        expiry << self.expiry_shift | total << 1 & self.cursor_mask
    }

    #[inline(always)]
    pub fn unpack_expiry(&self, word: u64) -> u64 {
        word >> self.expiry_shift
    }

    pub fn unpack_cursor(&self, word: u64) -> u64 {
        (word & self.cursor_mask) >> 1
    }

    /// The open word with this expiry, and `permits` more than `word`. The sum may wrap.
    #[inline(always)]
    pub fn advance_word(&self, word: u64, expiry: u64, permits: u64) -> u64 {
        self.pack_word(expiry, (word >> 1).wrapping_add(permits)) | OPEN
    }

    /// The permits of `word`'s batch, after the sealed word `previous`. A batch has at least one
    /// permit, so equal cursors mean a whole cycle.
    #[inline(always)]
    pub fn get_batch_length(&self, word: u64, previous: u64) -> u64 {
        let distance = (word | OPEN).wrapping_sub(previous + 2) & self.cursor_mask;
        if word == previous { 0 } else { (distance >> 1) + 1 }
    }

    /// When the batch of `word` expires.
    #[inline(always)]
    pub fn get_expiry_time(&self, word: u64) -> u64 {
        self.unpack_expiry(word) * self.tick + self.origin
    }

    /// The first expiry at or after `time`.
    #[inline(always)]
    pub fn round_to_expiry(&self, time: u64) -> u64 {
        time.saturating_sub(self.origin).div_ceil(self.tick)
    }

    /// Whether a migration at `now` would move `last_due` on by much.
    pub fn should_move_origin(&self, now: u64) -> bool {
        self.end > self.last_due
            && now.saturating_sub(self.origin) > (self.last_due - self.origin) / 4 * 3
    }

    #[inline(always)]
    pub fn check_end(&self, ready_at: u64) -> ReadyTime {
        ReadyTime::new(if ready_at > self.end { NEVER } else { ready_at })
    }
}
