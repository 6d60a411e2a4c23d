//! A rule set's clock, which does not show in its type.

use std::sync::Arc;
use std::time::Duration;

use crate::clock::{Clock, DefaultClock, Timer};
use crate::wait::BoxFuture;

pub trait DynTimer: Clock + Send + Sync {
    fn start_sleep(&self, deadline: u64) -> BoxFuture<'_, ()>;

    fn get_slack(&self) -> Duration;
}

impl<T: Timer + Send> DynTimer for T {
    fn start_sleep(&self, deadline: u64) -> BoxFuture<'_, ()> {
        Box::pin(self.sleep_until(deadline))
    }

    fn get_slack(&self) -> Duration {
        self.slack()
    }
}

/// The default clock, unless another has been set.
#[derive(Clone, Default)]
pub struct RuleClock(pub Option<Arc<dyn DynTimer>>);

impl Clock for RuleClock {
    #[inline(always)]
    fn now_nanos(&self) -> u64 {
        match &self.0 {
            None => DefaultClock.now_nanos(),
            Some(timer) => timer.now_nanos(),
        }
    }

    #[inline(always)]
    fn get_resolution(&self) -> Duration {
        self.0.as_ref().map_or(DefaultClock.get_resolution(), |timer| timer.get_resolution())
    }

    #[inline]
    fn get_unix_time(&self) -> Option<Duration> {
        self.0.as_ref()?.get_unix_time()
    }
}

impl Timer for RuleClock {
    fn sleep_until(&self, deadline: u64) -> impl Future<Output = ()> + Send {
        self.0.as_deref().unwrap_or(&DefaultClock).start_sleep(deadline)
    }

    fn slack(&self) -> Duration {
        self.0.as_deref().unwrap_or(&DefaultClock).get_slack()
    }
}
