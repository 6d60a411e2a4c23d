use core::sync::atomic::Ordering::Relaxed;

use super::wall::measure_offset;
use super::{Clock, WallClock};
use crate::outcome::to_nanos;
use crate::rate::SECOND;
use crate::sync::UnorderedU64;

/// No offset is this far from 0.
const UNMEASURED: u64 = 1 << 63;

/// Maps a clock's timestamps, which may count from 1970, onto the range that algorithms cover.
pub struct Timeline<C> {
    pub clock: C,
    origin: u64,
    /// [`WallClock::offset`], which is measured when it is first needed.
    wall_offset: UnorderedU64,
}

impl<C> Timeline<C> {
    /// For a clock that starts near 0.
    pub const fn from_zero(clock: C) -> Self {
        Self { clock, origin: 0, wall_offset: UnorderedU64::new(UNMEASURED) }
    }
}

impl<C: Clock> Timeline<C> {
    /// Returns the timeline and the time. It starts 100 days back, so that advice stays true if the
    /// clock steps back, and on a whole second, so that a window's ticks fall on whole milliseconds.
    #[inline]
    pub fn start_now(clock: C) -> (Self, u64) {
        let reading = clock.now_nanos();
        let origin = reading.saturating_sub(100 * 86_400 * SECOND) / SECOND * SECOND;
        (Self { clock, origin, wall_offset: UnorderedU64::new(UNMEASURED) }, reading - origin)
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
        to_nanos(self.clock.get_resolution())
    }

    pub fn get_wall_clock(&self) -> WallClock {
        let has_unix_time = self.clock.get_unix_time().is_some();
        let system = if has_unix_time { None } else { super::get_system_offset() };
        let read_reference = || match (system, self.clock.get_unix_time()) {
            (_, Some(unix_time)) => to_nanos(unix_time),
            #[cfg(feature = "std")]
            (Some(_), None) => super::StdClock.now_nanos(),
            _ => self.clock.now_nanos(),
        };
        if self.wall_offset.load(Relaxed) == UNMEASURED {
            // A caller whose time is 0 would not check it.
            system.inspect(|system| _ = system.check_offset());
            let (_, offset) = measure_offset(|| self.read_time(), read_reference);
            // Racing callers must agree on it.
            let _ = self.wall_offset.compare_exchange(
                UNMEASURED,
                offset.cast_unsigned(),
                Relaxed,
                Relaxed,
            );
        }
        WallClock { offset: self.wall_offset.load(Relaxed).cast_signed(), system }
    }

    #[cfg(any(feature = "keyed", all(feature = "serde", feature = "std")))]
    pub fn get_unix_time(&self, now: u64) -> u64 {
        self.get_wall_clock().load_mapping(now).to_unix_time(now)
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
