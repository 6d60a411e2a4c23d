//! Waiting, for every policy and store.
//!
//! Waiters queue in order, and only the first holds a reservation. If each reserved on arrival,
//! callers who give up would leave a debt that outruns the clock.

pub mod entries;
pub mod joint;
#[cfg(feature = "keyed")]
pub mod keyed;
mod lateness;
pub mod queue;
mod ramp;
#[cfg(feature = "redis")]
mod surplus;
pub mod waiter;

use std::any::Any;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;

use queue::WaitQueue;

use crate::algorithm::{Burst, ReadyTime, Request};
use crate::outcome::{Denied, Grant};
use crate::store::MAX_MEMBERS;

pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// The policy that a key's handle supplies, whatever its type.
pub type SuppliedPolicy = Option<Arc<dyn Any + Send + Sync>>;

/// A grant, and when it falls due on the timeline of [`QueueStore::read_time`].
pub struct TimedGrant {
    pub grant: Grant,
    pub due: u64,
}

impl TimedGrant {
    /// The grant of a waiter that arrived at this time.
    fn count_delay_from(mut self, arrived_at: u64) -> Grant {
        // Settlement needs to know whether the grant was delayed at all.
        self.grant.delay = self.due.saturating_sub(arrived_at).max(self.grant.delay.min(1));
        self.grant
    }
}

/// A reservation that has been asked for.
pub enum StartedReservation {
    Ready(Result<TimedGrant, Denied>),
    /// From a remote store. Dropping the future cancels the reservation.
    Pending(BoxFuture<'static, Result<TimedGrant, Denied>>),
}

impl StartedReservation {
    #[cfg(feature = "redis")]
    async fn wait_for_decision(self) -> Result<TimedGrant, Denied> {
        match self {
            Self::Ready(decision) => decision,
            Self::Pending(decision) => decision.await,
        }
    }
}

/// What a wait queue needs of the limit that it serves. No method blocks on the network.
pub trait QueueStore {
    fn as_queue_store(&self) -> &dyn QueueStore;

    fn read_time(&self) -> u64;

    /// Blocks the thread until `time`, or until it is unparked.
    fn park_until(&self, time: u64);

    fn get_supplied_policy(&self) -> SuppliedPolicy {
        None
    }

    /// Runs `operation` on the same limit under `policy`, which another handle of it supplied.
    fn run_under_policy(
        &self,
        _policy: &SuppliedPolicy,
        operation: &mut dyn FnMut(&dyn QueueStore),
    ) {
        operation(self.as_queue_store());
    }

    fn start_reservation(&self, request: Request) -> StartedReservation;

    /// The time, and when `permits` could be served after `queued_permits` others.
    fn get_ready_time(&self, queued_permits: u64, permits: u64) -> (u64, ReadyTime);

    /// Returns whether anything was restored.
    fn refund_grant(&self, grant: &Grant) -> bool;

    fn get_pause_end(&self) -> u64;

    /// Whether the limit is as good as unused.
    fn has_recovered(&self) -> bool;

    /// One for each member, if they are known.
    fn get_bursts(&self) -> [Option<Burst>; MAX_MEMBERS];

    fn is_remote(&self) -> bool {
        false
    }

    /// Whether a new caller must go through the queue.
    fn has_waiters(&self) -> bool;

    fn open_queue(&self) -> QueueRef<'_>;
}

/// Whether a request for `permits` may be decided at once, without overtaking a waiter.
#[inline(always)]
pub fn can_bypass_queue(store: &(impl QueueStore + ?Sized), permits: u64) -> bool {
    permits == 0 || !store.has_waiters()
}

/// A store whose clock async code can sleep on.
pub trait TimedStore: QueueStore + Sync {
    fn sleep_until(&self, time: u64) -> BoxFuture<'_, ()>;

    fn get_slack(&self) -> u64;
}

pub enum QueueRef<'a> {
    Borrowed(&'a WaitQueue),
    /// A key's queue, which stays in its map while it is referenced.
    Shared(Arc<WaitQueue>),
}

impl Deref for QueueRef<'_> {
    type Target = WaitQueue;

    fn deref(&self) -> &WaitQueue {
        match self {
            Self::Borrowed(queue) => queue,
            Self::Shared(queue) => queue,
        }
    }
}
