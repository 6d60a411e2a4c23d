//! How a busy period is stored: in the word, and in one of two period starts beside it.

use core::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::state::{ObservedState, UpdateError};
use crate::sync::AtomicU64;

/// Set by the first caller after a gap, and cleared by the swap that starts the next period.
pub const SEALED: u64 = 1 << 62;
/// Set by a refusal, and cleared by the next reservation.
pub const REFUSED: u64 = 1 << 61;
/// Which of the two period starts is the current one.
pub const ODD: u64 = 1 << 60;
/// The low bits are the start of a cold period with one permit. The current period start is then
/// unused, until a caller writes this one to it and swaps in the word that counts the permit.
pub const COMPACT: u64 = 1 << 59;
/// The permits reserved, offset by a hash of the period's start, so that a thread that was
/// suspended through two periods does not find its word again.
pub const COUNT: u64 = COMPACT - 1;

pub struct WarmUpState {
    pub period_starts: [PeriodStart; 2],
    /// The latest start that a caller proposed and lost with. Later proposals are no earlier, or
    /// callers with old timestamps could starve that one.
    pub min_next_start: AtomicU64,
}

/// From period to period, `time` grows and `cold_at` does not shrink, so a late swap fails.
pub struct PeriodStart {
    pub time: AtomicU64,
    pub cold_at: AtomicU64,
}

#[derive(Clone, Copy)]
pub struct BusyPeriod {
    pub start: u64,
    pub warmth: u64,
    pub permits: u64,
    pub is_odd: bool,
}

impl BusyPeriod {
    #[inline]
    fn compute_offset(start: u64) -> u64 {
        start.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 4
    }

    #[inline]
    pub fn pack_word(self) -> u64 {
        (Self::compute_offset(self.start) + self.permits) & COUNT
            | if self.is_odd { ODD } else { 0 }
    }

    #[inline]
    pub fn add_permits(self, permits: u64) -> Self {
        Self { permits: self.permits.saturating_add(permits).min(COUNT), ..self }
    }
}

impl WarmUpState {
    /// Returns the word too.
    pub fn new(start: u64, warmth: u64, flags: u64) -> (u64, Self) {
        let period = BusyPeriod { start, warmth, permits: 0, is_odd: false };
        let state = Self {
            period_starts: [(); 2].map(|()| PeriodStart {
                time: AtomicU64::new(start),
                cold_at: AtomicU64::new(start + warmth),
            }),
            min_next_start: AtomicU64::new(start),
        };
        (period.pack_word() | flags, state)
    }

    /// The period that `word` stands for, provided that it is still the word afterwards.
    #[inline]
    pub fn load_period(&self, word: u64) -> BusyPeriod {
        let is_odd = word & ODD != 0;
        if word & COMPACT != 0 {
            return BusyPeriod { start: word & COUNT, warmth: 0, permits: 1, is_odd };
        }
        let period_start = &self.period_starts[usize::from(is_odd)];
        // These pair with `start_next_period`: a later period's start fails `validate_read`.
        let start = period_start.time.load(Acquire);
        let warmth = period_start.cold_at.load(Acquire).saturating_sub(start);
        let permits = word.wrapping_sub(BusyPeriod::compute_offset(start)) & COUNT;
        BusyPeriod { start, warmth, permits, is_odd }
    }

    /// Replaces a compact word with the one that counts the same period's permits.
    #[inline]
    pub fn expand_word(
        &self,
        observed: &mut ObservedState<'_>,
        period: BusyPeriod,
    ) -> Result<(), UpdateError> {
        if observed.get_value() & COMPACT == 0 {
            return Ok(());
        }
        // Pairs with `load_period`. A late write changes nothing, since only an expansion with a
        // start no earlier ends a run of compact words. `cold_at` is earlier than the start already.
        self.period_starts[usize::from(period.is_odd)].time.fetch_max(period.start, AcqRel);
        observed.swap_state(period.pack_word() | observed.get_value() & REFUSED)
    }
}

#[inline]
pub fn set_refused_flag(observed: &mut ObservedState<'_>) -> Result<(), UpdateError> {
    match observed.get_value() {
        word if word & (REFUSED | SEALED) == 0 => observed.swap_state(word | REFUSED),
        _ => observed.validate_read(),
    }
}
