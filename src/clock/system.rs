//! The clocks that follow real time.

use std::sync::LazyLock;
use std::time::Duration;

use super::anchor::{Anchor, Sources};
use super::{Clock, DefaultClock, park_in_real_time};
use crate::outcome::to_nanos;

/// The operating system's monotonic clock, read on every call. It is slower than
/// [`DefaultClock`], shares its origin, and needs no calibration.
///
/// ```
/// use atomic_limiter::{Limiter, Rate, StdClock, TokenBucket};
///
/// let limiter = Limiter::with_clock(TokenBucket::new(Rate::per_second(5)), StdClock);
/// assert!(limiter.try_acquire().is_ok());
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct StdClock;

impl Clock for StdClock {
    #[inline]
    #[cfg(not(all(target_arch = "wasm32", target_os = "unknown")))]
    fn now_nanos(&self) -> u64 {
        static ORIGIN: LazyLock<std::time::Instant> = LazyLock::new(std::time::Instant::now);
        to_nanos(ORIGIN.elapsed())
    }

    /// `std` has no clock here, and quanta reads `performance.now()`.
    #[cfg(all(target_arch = "wasm32", target_os = "unknown"))]
    fn now_nanos(&self) -> u64 {
        static ORIGIN: LazyLock<quanta::Instant> = LazyLock::new(quanta::Instant::now);
        to_nanos(ORIGIN.elapsed())
    }

    fn park_until(&self, deadline: u64) {
        park_in_real_time(self, deadline);
    }
}

impl Clock for DefaultClock {
    #[inline(always)]
    fn now_nanos(&self) -> u64 {
        static SHARED: LazyLock<(Anchor, SystemSources)> = LazyLock::new(|| {
            let counter = quanta::Clock::new();
            let nanos_per_tick = counter.delta_as_nanos(0, 1 << 32);
            (Anchor::new(), SystemSources { counter, nanos_per_tick })
        });
        let (anchor, sources) = &*SHARED;
        anchor.read_time(sources)
    }

    #[inline(always)]
    fn get_resolution(&self) -> Duration {
        Duration::from_micros(50)
    }

    fn block_until(&self, deadline: u64) {
        while let remaining @ 1.. = deadline.saturating_sub(self.now_nanos()) {
            match Duration::from_nanos(remaining) {
                // A sleep would take several times as long.
                remaining if remaining <= self.get_resolution() => std::hint::spin_loop(),
                remaining => std::thread::sleep(remaining),
            }
        }
    }

    fn park_until(&self, deadline: u64) {
        park_in_real_time(self, deadline);
    }
}

struct SystemSources {
    counter: quanta::Clock,
    /// With 32 fractional bits.
    nanos_per_tick: u64,
}

impl Sources for SystemSources {
    #[inline(always)]
    fn read_counter(&self) -> u64 {
        ((u128::from(self.counter.raw()) * u128::from(self.nanos_per_tick)) >> 32) as u64
    }

    fn read_trusted(&self) -> u64 {
        StdClock.now_nanos()
    }
}
