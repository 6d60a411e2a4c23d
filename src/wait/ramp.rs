//! Spreads out the waiters that a pause has collected, so that they do not all proceed at its end.

use crate::rate::SECOND;

/// They proceed within this fraction of the pause, or within `MAX_RAMP_TIME` if that is shorter.
const PAUSE_DIVISOR: u64 = 4;
pub const MAX_RAMP_TIME: u64 = SECOND;

/// The queue may show fewer waiters than there are, since joint ones can stand in another.
const MIN_WAITER_COUNT: usize = 16;

pub(super) struct Ramp {
    pause_end: u64,
    end: u64,
    next_release_at: u64,
}

impl Ramp {
    pub const NONE: Self = Self { pause_end: 0, end: 0, next_release_at: 0 };

    pub fn record_pause(&mut self, pause_end: u64, now: u64) {
        if pause_end > now && pause_end != self.pause_end {
            let end =
                pause_end.saturating_add(((pause_end - now) / PAUSE_DIVISOR).min(MAX_RAMP_TIME));
            *self = Self { pause_end, end, next_release_at: 0 };
        }
    }

    /// The earliest due time for a waiter that arrived at this time.
    pub fn get_release_time(&self, arrived_at: u64) -> u64 {
        if arrived_at < self.pause_end { self.next_release_at } else { 0 }
    }

    /// `waiter_count` includes the waiter that is released.
    pub fn record_release(&mut self, due: u64, waiter_count: usize) {
        self.next_release_at = match (self.pause_end..self.end).contains(&due) {
            true => due + (self.end - due) / waiter_count.max(MIN_WAITER_COUNT) as u64,
            false => 0,
        };
    }
}
