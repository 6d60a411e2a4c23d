//! A manual clock that allows untimed grants, as the default clock does.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use atomic_limiter::{Clock, ManualClock, Timer};

/// A call that blocks moves the time itself.
#[derive(Clone, Default)]
pub struct CoarseClock {
    pub manual: ManualClock,
    pub resolution: Duration,
    read_count: Arc<AtomicU64>,
}

impl CoarseClock {
    pub fn new() -> Self {
        Self { resolution: Duration::from_micros(50), ..Self::default() }
    }

    /// The readings since the last call.
    pub fn take_read_count(&self) -> u64 {
        self.read_count.swap(0, Relaxed)
    }
}

impl Clock for CoarseClock {
    fn now_nanos(&self) -> u64 {
        self.read_count.fetch_add(1, Relaxed);
        self.manual.now_nanos()
    }

    fn get_resolution(&self) -> Duration {
        self.resolution
    }

    fn block_until(&self, deadline: u64) {
        self.manual.advance(Duration::from_nanos(deadline.saturating_sub(self.manual.now_nanos())));
    }
}

impl Timer for CoarseClock {
    async fn sleep_until(&self, deadline: u64) {
        self.manual.sleep_until(deadline).await;
    }
}
