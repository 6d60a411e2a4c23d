use core::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Clock, DefaultClock, StdClock, Timer};
use crate::outcome::to_nanos;

/// Tokio's clock, which follows `tokio::time::pause` and `advance`.
///
/// ```
/// use atomic_limiter::{LeakyBucket, Limiter, Rate, TokioClock};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), atomic_limiter::Denied> {
/// let limiter = Limiter::with_clock(LeakyBucket::new(Rate::per_hour(1)), TokioClock::new());
/// limiter.acquire(1).await?;
/// // Under paused time, this hour passes at once.
/// assert_eq!(limiter.acquire(1).await?.delay().as_secs(), 3_600);
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct TokioClock {
    origin: Instant,
}

impl TokioClock {
    /// A clock that starts at 0 now. [`TokioClock`] has an example.
    pub fn new() -> Self {
        Self { origin: Instant::now() }
    }
}

impl Default for TokioClock {
    fn default() -> Self {
        Self::new()
    }
}

impl Clock for TokioClock {
    fn now_nanos(&self) -> u64 {
        to_nanos(self.origin.elapsed())
    }
}

fn get_remaining_time(clock: &impl Clock, deadline: u64) -> Duration {
    Duration::from_nanos(deadline.saturating_sub(clock.now_nanos()))
}

impl Timer for TokioClock {
    fn sleep_until(&self, deadline: u64) -> impl Future<Output = ()> + Send {
        sleep(get_remaining_time(self, deadline))
    }
}

async fn sleep_in_real_time(clock: &impl Clock, deadline: u64) {
    /// More than this clock and tokio's disagree by, unless tokio's time is paused.
    const MAX_CLOCK_ERROR: Duration = Duration::from_micros(100);
    sleep(get_remaining_time(clock, deadline)).await;
    let remaining = get_remaining_time(clock, deadline);
    if remaining > MAX_CLOCK_ERROR {
        // Another sleep would return at once again. Dropping the sender ends the blocking task.
        let (_sender, receiver) = std::sync::mpsc::channel::<()>();
        let _ = tokio::task::spawn_blocking(move || receiver.recv_timeout(remaining)).await;
    }
}

impl Timer for DefaultClock {
    fn sleep_until(&self, deadline: u64) -> impl Future<Output = ()> + Send {
        sleep_in_real_time(self, deadline)
    }
}

impl Timer for StdClock {
    fn sleep_until(&self, deadline: u64) -> impl Future<Output = ()> + Send {
        sleep_in_real_time(self, deadline)
    }
}
