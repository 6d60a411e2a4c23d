//! Where a limiter gets its time, and how it sleeps.

#[cfg(feature = "std")]
mod anchor;
mod manual;
#[cfg(feature = "std")]
mod system;
mod timeline;
#[cfg(feature = "tokio")]
mod tokio;
mod wall;

use alloc::sync::Arc;
use core::time::Duration;

#[cfg(feature = "tokio")]
pub use self::tokio::TokioClock;
pub use manual::ManualClock;
#[cfg(feature = "std")]
pub use system::StdClock;
pub(crate) use timeline::Timeline;
pub(crate) use wall::{UnixMapping, WallClock};

/// The clock that limiters use unless given another: the processor's counter, kept within
/// 50 µs of the operating system's monotonic clock.
///
/// It is shared by the whole process and starts at 0 on first use, which calibrates the counter
/// once (200 ms at worst). Without the `std` feature it is not a [`Clock`]: pass your own to
/// `with_clock`.
///
/// ```
/// use atomic_limiter::{Clock, DefaultClock};
///
/// let before = DefaultClock.now_nanos();
/// assert!(DefaultClock.now_nanos() >= before);
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct DefaultClock;

/// A source of time.
///
/// A clock that stands still or steps back never makes a limiter grant more.
///
/// ```
/// use atomic_limiter::{Clock, Limiter, Rate, TokenBucket};
/// # fn timer_ticks() -> u64 { 7 }
///
/// struct Microseconds;
///
/// impl Clock for Microseconds {
///     fn now_nanos(&self) -> u64 {
///         timer_ticks() * 1_000
///     }
/// }
///
/// let limiter = Limiter::with_clock(TokenBucket::new(Rate::per_second(5)), Microseconds);
/// assert_eq!(limiter.available(), 5);
/// ```
pub trait Clock {
    /// Nanoseconds since any fixed moment. [`Clock`] has an example.
    fn now_nanos(&self) -> u64;

    /// How far off the timing of a refusal may be. The default is 0, and [`DefaultClock`] has 50 µs.
    ///
    /// At 50 µs or more, a fast bucket reads the clock once for a block of permits, and a request
    /// for nearly its whole burst may block for that long. The ceiling stays exact. The value must
    /// never change.
    #[inline]
    fn get_resolution(&self) -> Duration {
        Duration::ZERO
    }

    /// The time since the Unix epoch, for a clock that keeps its own. Fixed windows and snapshots
    /// read it once, and count on from there by [`now_nanos`](Self::now_nanos).
    ///
    /// The default is `None`, for the operating system's time. Where there is none, as without
    /// `std`, the clock's own zero counts as the epoch.
    #[inline]
    fn get_unix_time(&self) -> Option<Duration> {
        None
    }

    /// Blocks the thread until [`now_nanos`](Self::now_nanos) reaches `deadline`.
    /// The default sleeps in real time.
    #[cfg(feature = "std")]
    fn block_until(&self, deadline: u64) {
        while let remaining @ 1.. = deadline.saturating_sub(self.now_nanos()) {
            std::thread::sleep(Duration::from_nanos(remaining));
        }
    }

    /// As [`block_until`](Self::block_until), but it may return early, and should when the thread
    /// is [unparked](std::thread::Thread::unpark). Then a blocked caller gets refunded permits at
    /// once. The default calls `block_until`.
    #[cfg(feature = "std")]
    fn park_until(&self, deadline: u64) {
        self.block_until(deadline);
    }
}

#[cfg(feature = "std")]
pub(crate) fn park_in_real_time(clock: &impl Clock, deadline: u64) {
    std::thread::park_timeout(Duration::from_nanos(deadline.saturating_sub(clock.now_nanos())));
}

/// `None` where there is no system time.
fn get_system_offset() -> Option<&'static wall::SystemOffset> {
    #[cfg(all(feature = "std", not(all(target_arch = "wasm32", target_os = "unknown"))))]
    {
        use std::time::SystemTime;

        static SHARED: std::sync::LazyLock<wall::SystemOffset> = std::sync::LazyLock::new(|| {
            wall::SystemOffset::new(|| {
                let read_system =
                    || SystemTime::UNIX_EPOCH.elapsed().map_or(0, crate::outcome::to_nanos);
                wall::measure_offset(|| StdClock.now_nanos(), read_system)
            })
        });
        return Some(&SHARED);
    }
    #[allow(unreachable_code)]
    None
}

/// The default of [`Timer::slack`], which blocking calls use too.
#[cfg(feature = "std")]
pub(crate) const DEFAULT_SLACK: Duration = Duration::from_millis(4);

/// A clock that async code can sleep on, which `acquire` needs.
///
/// The `tokio` feature implements it for the built-in clocks. Another runtime needs one method:
///
/// ```
/// use atomic_limiter::{Clock, DefaultClock, Limiter, Rate, Timer, TokenBucket};
/// use std::time::Duration;
///
/// struct Smol;
///
/// impl Clock for Smol {
///     fn now_nanos(&self) -> u64 {
///         DefaultClock.now_nanos()
///     }
/// }
///
/// impl Timer for Smol {
///     async fn sleep_until(&self, deadline: u64) {
///         smol::Timer::after(Duration::from_nanos(deadline.saturating_sub(self.now_nanos()))).await;
///     }
/// }
///
/// let limiter = Limiter::with_clock(TokenBucket::new(Rate::per_second(100)), Smol);
/// smol::block_on(limiter.acquire(1))?;
/// # Ok::<(), atomic_limiter::Denied>(())
/// ```
#[cfg(feature = "std")]
#[diagnostic::on_unimplemented(
    message = "`{Self}` has no async timer, so this limiter cannot `acquire().await`",
    note = "on tokio, turn on atomic-limiter's `tokio` feature",
    note = "on another runtime, implement `atomic_limiter::Timer` for your own clock"
)]
pub trait Timer: Clock + Sync {
    /// Sleeps until [`now_nanos`](Clock::now_nanos) reaches `deadline`. Waking early is harmless.
    fn sleep_until(&self, deadline: u64) -> impl Future<Output = ()> + Send;

    /// The lateness that waiters always make up for: 4 ms by default.
    ///
    /// A coarser timer needs no setting, since the queue measures its lateness, up to 50 ms.
    /// Anything later is a stall, and is not made up for. [`Timer`] has an example, with the default.
    fn slack(&self) -> Duration {
        DEFAULT_SLACK
    }
}

macro_rules! forward_to_pointee {
    ($($pointer:ty),*) => {$(
        impl<C: Clock + ?Sized> Clock for $pointer {
            #[inline]
            fn now_nanos(&self) -> u64 {
                C::now_nanos(self)
            }

            #[inline]
            fn get_resolution(&self) -> Duration {
                C::get_resolution(self)
            }

            #[inline]
            fn get_unix_time(&self) -> Option<Duration> {
                C::get_unix_time(self)
            }

            #[cfg(feature = "std")]
            fn block_until(&self, deadline: u64) {
                C::block_until(self, deadline);
            }

            #[cfg(feature = "std")]
            fn park_until(&self, deadline: u64) {
                C::park_until(self, deadline);
            }
        }

        #[cfg(feature = "std")]
        impl<C: Timer + Send> Timer for $pointer {
            fn sleep_until(&self, deadline: u64) -> impl Future<Output = ()> + Send {
                C::sleep_until(self, deadline)
            }

            fn slack(&self) -> Duration {
                C::slack(self)
            }
        }
    )*};
}
forward_to_pointee!(&C, Arc<C>);

/// A waker that unparks the calling thread.
#[cfg(feature = "std")]
pub(crate) fn create_thread_waker() -> std::task::Waker {
    struct ThreadWaker(std::thread::Thread);

    impl std::task::Wake for ThreadWaker {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    Arc::new(ThreadWaker(std::thread::current())).into()
}
