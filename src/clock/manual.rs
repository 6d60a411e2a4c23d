use alloc::sync::Arc;
#[cfg(target_has_atomic = "64")]
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

#[cfg(not(target_has_atomic = "64"))]
use portable_atomic::AtomicU64;

use super::Clock;
use crate::outcome::to_nanos;

/// A clock for tests, which moves only when told to. It starts at 0, and clones share the time.
///
/// Threads and tasks that wait on a limiter with this clock sleep until
/// [`advance`](Self::advance) reaches their due time.
///
/// ```
/// use atomic_limiter::{Limiter, ManualClock, Rate, SlidingWindow};
/// use std::time::Duration;
///
/// let clock = ManualClock::new();
/// let limiter = Limiter::with_clock(SlidingWindow::new(Rate::per_hour(1)), clock.clone());
/// assert!(limiter.try_acquire().is_ok());
/// assert!(limiter.try_acquire().is_err());
/// clock.advance(Duration::from_secs(3_600));
/// assert!(limiter.try_acquire().is_ok());
/// ```
#[derive(Clone, Debug, Default)]
pub struct ManualClock(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    /// Relaxed, so that this clock hides no missing synchronisation in the code under test.
    /// TimerQueue read it under their lock, which `advance` takes afterwards.
    now: AtomicU64,
    /// The Unix time at 0.
    started_at: Duration,
    #[cfg(feature = "std")]
    timers: sleep::TimerQueue,
}

impl ManualClock {
    /// A clock that reads 0, at the Unix epoch. [`ManualClock`] has an example.
    pub fn new() -> Self {
        Self::default()
    }

    /// A clock that reads 0 at `system_time`, for a [`FixedWindow`](crate::FixedWindow) or a snapshot.
    /// Both times advance together. A time before 1970 counts as the epoch.
    #[cfg(feature = "std")]
    pub fn with_system_time(system_time: std::time::SystemTime) -> Self {
        let started_at = system_time.duration_since(std::time::UNIX_EPOCH).unwrap_or_default();
        Self(Arc::new(Shared { started_at, ..Shared::default() }))
    }

    /// Moves the time forward, and wakes whoever is then due. [`ManualClock`] has an example.
    pub fn advance(&self, duration: Duration) {
        let forward = |now: u64| Some(now.saturating_add(to_nanos(duration)));
        let _always_ok = self.0.now.fetch_update(Relaxed, Relaxed, forward);
        #[cfg(feature = "std")]
        self.0.timers.wake_due(self.now_nanos());
    }
}

impl Clock for ManualClock {
    #[inline]
    fn now_nanos(&self) -> u64 {
        self.0.now.load(Relaxed)
    }

    #[inline]
    fn get_unix_time(&self) -> Option<Duration> {
        Some(self.0.started_at.saturating_add(Duration::from_nanos(self.now_nanos())))
    }

    #[cfg(feature = "std")]
    fn block_until(&self, deadline: u64) {
        while self.now_nanos() < deadline {
            self.park_until(deadline);
        }
    }

    #[cfg(feature = "std")]
    fn park_until(&self, deadline: u64) {
        let entry = sleep::TimerEntry::new(self, deadline);
        if entry.poll_deadline(&super::create_thread_waker()).is_pending() {
            std::thread::park();
        }
    }
}

#[cfg(feature = "std")]
mod sleep {
    use std::collections::BTreeMap;
    use std::sync::{Mutex, MutexGuard, PoisonError};
    use std::task::{Poll, Waker};
    use std::time::Duration;

    use super::ManualClock;
    use crate::clock::{Clock, Timer};

    #[derive(Debug, Default)]
    pub(super) struct TimerQueue(Mutex<TimerEntries>);

    #[derive(Debug, Default)]
    struct TimerEntries {
        /// By deadline, then by ID.
        wakers: BTreeMap<(u64, u64), Waker>,
        last_id: u64,
    }

    impl TimerQueue {
        fn lock_entries(&self) -> MutexGuard<'_, TimerEntries> {
            self.0.lock().unwrap_or_else(PoisonError::into_inner)
        }

        pub(super) fn wake_due(&self, now: u64) {
            let due = {
                let mut entries = self.lock_entries();
                let later = entries.wakers.split_off(&(now, u64::MAX));
                std::mem::replace(&mut entries.wakers, later)
            };
            due.into_values().for_each(Waker::wake);
        }
    }

    /// Removes its waker when it is dropped.
    pub(super) struct TimerEntry<'a> {
        clock: &'a ManualClock,
        key: (u64, u64),
    }

    impl<'a> TimerEntry<'a> {
        pub(super) fn new(clock: &'a ManualClock, deadline: u64) -> Self {
            let mut entries = clock.0.timers.lock_entries();
            entries.last_id += 1;
            Self { clock, key: (deadline, entries.last_id) }
        }

        pub(super) fn poll_deadline(&self, waker: &Waker) -> Poll<()> {
            let mut entries = self.clock.0.timers.lock_entries();
            if self.clock.now_nanos() >= self.key.0 {
                return Poll::Ready(());
            }
            let replaced = entries.wakers.insert(self.key, waker.clone());
            drop((entries, replaced));
            Poll::Pending
        }
    }

    impl Drop for TimerEntry<'_> {
        fn drop(&mut self) {
            let _dropped_after_the_lock =
                self.clock.0.timers.lock_entries().wakers.remove(&self.key);
        }
    }

    impl Timer for ManualClock {
        async fn sleep_until(&self, deadline: u64) {
            let entry = TimerEntry::new(self, deadline);
            std::future::poll_fn(|context| entry.poll_deadline(context.waker())).await;
        }

        fn slack(&self) -> Duration {
            Duration::ZERO
        }
    }
}
