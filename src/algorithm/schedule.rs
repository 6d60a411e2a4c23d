//! Where a fixed window's boundaries lie, in Unix nanoseconds.

#[cfg_attr(not(feature = "calendar"), path = "schedule/no_calendar.rs")]
pub mod calendar;

use calendar::Calendar;

/// The year 2239. No window is open after it.
pub const END: u64 = 8_500_000_000_000_000_000;

/// Windows are numbered in order. Each ends where the next starts, and a calendar's can be empty.
#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    period: u64,
    /// Replaces the multiples of the period.
    pub calendar: Option<&'static Calendar>,
    /// Together they divide any time below 2^63 by the period, exactly.
    multiplier: u64,
    shift: u32,
}

impl PartialEq for Schedule {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        (self.period, self.calendar) == (other.period, other.calendar)
    }
}

impl Schedule {
    /// `period` is at least 2.
    pub const fn new(period: u64) -> Self {
        let shift = (period - 1).ilog2();
        let multiplier = (1u128 << (64 + shift)).div_ceil(period as u128) as u64;
        Self { period, calendar: None, multiplier, shift }
    }

    /// The index and the end of the window that holds the present time, which is at most [`END`].
    #[inline(always)]
    pub fn get_current(&self, unix_time: u64) -> (u64, u64) {
        match self.calendar {
            Some(calendar) => calendar.get_current(unix_time),
            None => {
                let index = ((u128::from(unix_time) * u128::from(self.multiplier)) >> 64) as u64
                    >> self.shift;
                (index, (index + 1) * self.period)
            }
        }
    }

    /// The index of the window that holds any time up to [`END`].
    #[inline]
    pub fn get_index(&self, unix_time: u64) -> u64 {
        match self.calendar {
            Some(calendar) => calendar.get_index(unix_time),
            None => self.get_current(unix_time).0,
        }
    }

    /// Past [`END`] for any index that is.
    #[inline]
    pub fn get_start(&self, index: u64) -> u64 {
        match self.calendar {
            Some(calendar) => calendar.get_start(index.min(END / self.period + 64)),
            None => index.saturating_mul(self.period),
        }
    }
}
