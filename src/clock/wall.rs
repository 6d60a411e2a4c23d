//! Maps a timeline onto Unix time, for fixed windows and snapshots.
//!
//! A clock that states its own Unix time has a constant offset. For any other, the offset follows
//! the operating system's time, which may be stepped. A step forward is followed. After a step
//! back, `floor` holds the time where it was until the system's catches up, so no window recurs.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sync::{AtomicU64, const_fn};

/// How long a step can go unnoticed.
const CHECK_INTERVAL: u64 = 100_000_000;

/// A smaller change is noise. Ignoring it keeps a boundary's time on the timeline constant.
const MIN_STEP: u64 = 100_000;

/// More than a caller's clock lags the one that `measure` reads.
const MAX_LAG: u64 = 1_000_000;

/// A reading of `own`, and how far `other` is ahead of it. Of several tries it takes the quickest,
/// since a thread may be suspended between the readings.
pub fn measure_offset(own: impl Fn() -> u64, other: impl Fn() -> u64) -> (u64, i64) {
    let tries = [(); 3].map(|()| (own(), other(), own()));
    let quickest = tries.into_iter().min_by_key(|(before, _, after)| before.abs_diff(*after));
    let (_, other_time, now) = quickest.unwrap_or_default();
    let offset = i128::from(other_time) - i128::from(now);
    (now, offset.clamp((-i64::MAX).into(), i64::MAX.into()) as i64)
}

/// The system's time, as an offset from its monotonic clock.
#[derive(Debug)]
pub struct SystemOffset {
    /// Returns the monotonic time, and the Unix time less that.
    measure: fn() -> (u64, i64),
    offset: AtomicU64,
    floor: AtomicU64,
    /// The Unix time from which the offset is trusted for an interval. Only a hint.
    checked_at: AtomicU64,
    /// No caller has been given a later Unix time.
    bound: AtomicU64,
}

impl SystemOffset {
    const_fn! {
        #[cfg_attr(not(feature = "std"), allow(dead_code))]
        pub const fn new(measure: fn() -> (u64, i64)) -> Self {
            Self {
                measure,
                offset: AtomicU64::new(0),
                floor: AtomicU64::new(0),
                // Far from any time, so that the first caller checks.
                checked_at: AtomicU64::new(1 << 63),
                bound: AtomicU64::new(0),
            }
        }
    }

    #[inline(always)]
    fn load_offset(&self) -> i64 {
        // Pairs with the swap in `check_offset`: a lower offset comes with its floor.
        self.offset.load(Acquire).cast_signed()
    }

    #[cold]
    #[inline(never)]
    pub fn check_offset(&self) -> i64 {
        let (previous, (now, measured)) = (self.load_offset(), (self.measure)());
        let unix_time = now.saturating_add_signed(measured);
        let bound = self.bound.fetch_max(unix_time + CHECK_INTERVAL, Relaxed);
        if measured.abs_diff(previous) >= MIN_STEP {
            if measured < previous {
                self.floor.fetch_max(bound.min(now.saturating_add_signed(previous)), Relaxed);
            }
            // A failure means that another thread has measured it since.
            let [previous, measured] = [previous, measured].map(i64::cast_unsigned);
            let _ = self.offset.compare_exchange(previous, measured, Release, Relaxed);
        }
        self.checked_at.store(unix_time.saturating_sub(MAX_LAG), Relaxed);
        self.load_offset()
    }
}

/// How one timeline relates to Unix time.
#[derive(Clone, Copy, Debug)]
pub struct WallClock {
    /// From the timeline to Unix time or, with `system`, to the monotonic clock.
    pub offset: i64,
    pub system: Option<&'static SystemOffset>,
}

impl WallClock {
    /// For a policy that no limiter has yet.
    pub const UNBOUND: Self = Self { offset: 0, system: None };

    /// The mapping that holds at `now`. A time of 0 stands for any recent one.
    #[inline(always)]
    pub fn load_mapping(&self, now: u64) -> UnixMapping {
        let Some(system) = self.system else {
            return UnixMapping { offset: self.offset, floor: 0 };
        };
        let mut offset = self.offset.wrapping_add(system.load_offset());
        let age = now.wrapping_add_signed(offset).wrapping_sub(system.checked_at.load(Relaxed));
        if age >= CHECK_INTERVAL && now != 0 {
            offset = self.offset.wrapping_add(system.check_offset());
        }
        UnixMapping { offset, floor: system.floor.load(Relaxed) }
    }
}

/// Converts times for the length of one operation.
#[derive(Clone, Copy)]
pub struct UnixMapping {
    offset: i64,
    floor: u64,
}

impl UnixMapping {
    /// Unix nanoseconds, which stand still after a step back.
    #[inline(always)]
    pub fn to_unix_time(self, time: u64) -> u64 {
        time.saturating_add_signed(self.offset).max(self.floor)
    }

    /// As `to_unix_time`, but cheaper: a time before the epoch is above 2^63. Also returns whether
    /// the time stands still.
    #[inline(always)]
    pub fn to_present_time(self, now: u64) -> (u64, bool) {
        let unix_time = now.min(u64::MAX >> 1).wrapping_add_signed(self.offset);
        (unix_time.max(self.floor), unix_time < self.floor)
    }

    /// The first time at which `unix_time` is reached.
    #[inline(always)]
    pub fn to_timeline(self, unix_time: u64) -> u64 {
        if unix_time <= self.floor { 0 } else { unix_time.saturating_add_signed(-self.offset) }
    }
}
