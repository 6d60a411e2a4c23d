use super::Clock;
use crate::rate::SECOND;

/// Maps a clock's timestamps, which may count from 1970, onto the range that algorithms cover.
pub struct Timeline<C> {
    pub clock: C,
    origin: u64,
}

impl<C> Timeline<C> {
    /// For a clock that starts near 0.
    pub const fn from_zero(clock: C) -> Self {
        Self { clock, origin: 0 }
    }
}

impl<C: Clock> Timeline<C> {
    /// Returns the timeline and the time. It starts 100 days back, so that advice stays true if the
    /// clock steps back, and on a whole second, so that a window's ticks fall on whole milliseconds.
    #[inline]
    pub fn start_now(clock: C) -> (Self, u64) {
        let reading = clock.now_nanos();
        let origin = reading.saturating_sub(100 * 86_400 * SECOND) / SECOND * SECOND;
        (Self { clock, origin }, reading - origin)
    }

    #[inline(always)]
    pub fn read_time(&self) -> u64 {
        self.clock.now_nanos().saturating_sub(self.origin)
    }

    #[inline(always)]
    pub fn get_reader(&self) -> impl Fn() -> u64 + Copy {
        #[inline(always)]
        move || self.read_time()
    }

    #[inline(always)]
    pub fn get_resolution(&self) -> u64 {
        crate::outcome::to_nanos(self.clock.get_resolution())
    }

    pub fn block_until(&self, time: u64) {
        #[cfg(feature = "std")]
        self.clock.block_until(self.to_reading(time));
        #[cfg(not(feature = "std"))]
        while self.read_time() < time {
            core::hint::spin_loop();
        }
    }

    #[cfg(feature = "std")]
    pub fn to_reading(&self, time: u64) -> u64 {
        time.saturating_add(self.origin)
    }
}
